"""Runs on a table of measurements."""
