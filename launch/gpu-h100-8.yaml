# One spot node of eight H100s, through SkyPilot's managed jobs. For two nodes, set `chips: 16` and `nodes: 2`.
chip: h100
chips: 8
max_jobs: 4
skypilot:
  accelerators: H100:8
  nodes: 1
  infra: gcp  # to run in your bucket's region: --set profile.skypilot.infra=gcp/REGION
