"""The model folder on a disk or the hub: writing it whole, and reading it with care."""
