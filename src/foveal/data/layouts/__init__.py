"""The ways in which people arrange their files. Each is read as a `Dataset`."""
