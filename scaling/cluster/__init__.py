"""Runs a study on a cluster. Slurm, SkyPilot and Kubernetes place and restart the jobs; we render and submit them."""
