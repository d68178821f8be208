# A Slurm array whose jobs each get one node of eight H100s. Copy this file to describe your cluster.
chip: h100
chips: 8
max_jobs: 8
slurm:
  nodes: 1
  time: "24:00:00"
  cpus_per_task: 8
  # partition, account, qos and constraint are passed on to sbatch.
