"""Runs on images with masks."""
