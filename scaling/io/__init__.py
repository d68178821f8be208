"""Files, settings, tables, numbers and progress. Nothing here knows about models."""
