"""Readers for each format, and the batches that they become."""
