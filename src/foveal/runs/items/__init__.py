"""Runs on point clouds, series and texts."""
