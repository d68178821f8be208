"""What a run is before it starts: its shape, recipe, counts and placement. Built-in parts need no JAX here."""
