"""The hardware: chips, precision, processes, and the mesh."""
