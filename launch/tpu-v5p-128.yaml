# 64 v5p chips (the slice's name counts their 128 cores) on spot TPU VMs, through SkyPilot's managed jobs.
chip: v5p
chips: 64
max_jobs: 2
skypilot:
  accelerators: tpu-v5p-128
  runtime_version: v2-alpha-tpuv5
  infra: gcp  # pin it beside your bucket: --set profile.skypilot.infra=gcp/REGION
