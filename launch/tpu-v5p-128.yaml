# 64 v5p chips (the 128 in the name counts cores) on spot TPU VMs, through SkyPilot's managed jobs.
chip: v5p
chips: 64
max_jobs: 2
skypilot:
  accelerators: tpu-v5p-128
  runtime_version: v2-alpha-tpuv5
  infra: gcp  # to run in your bucket's region: --set profile.skypilot.infra=gcp/REGION
