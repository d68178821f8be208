"""Files, settings, tables, numbers and progress bars. Nothing here knows about models."""
