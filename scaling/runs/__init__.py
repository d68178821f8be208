"""What is stored of each run: its records, its checkpoints, and the code that made it."""
