"""Opening a model by its folder or hub name, and exporting it for `transformers`."""
