# 32 v6e chips as a JobSet on GKE. Build an image from launch/Dockerfile, and pass --set profile.jobset.image=IMAGE
chip: v6e
chips: 32
max_jobs: 4
jobset:
  image: scaling:latest
  accelerator: tpu-v6e-slice
  topology: 4x8
  slices: 1
  chips_per_host: 4
