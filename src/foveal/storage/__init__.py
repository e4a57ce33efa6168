"""The model folder on disk or on the hub: atomic writes and checked reads."""
