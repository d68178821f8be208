# 16 v5e chips on spot TPU VMs, through SkyPilot's managed jobs.
chip: v5e
chips: 16
max_jobs: 8
skypilot:
  accelerators: tpu-v5litepod-16
  runtime_version: v2-alpha-tpuv5-lite
  infra: gcp  # to run in your bucket's region: --set profile.skypilot.infra=gcp/REGION
