# A whole v5e pod on spot TPU VMs, through SkyPilot's managed jobs.
chip: v5e
chips: 256
max_jobs: 2
skypilot:
  accelerators: tpu-v5litepod-256
  runtime_version: v2-alpha-tpuv5-lite
  infra: gcp  # to run in your bucket's region: --set profile.skypilot.infra=gcp/REGION
