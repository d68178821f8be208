"""Studies: the file, its plan, the sweep that carries it out, and the results."""
