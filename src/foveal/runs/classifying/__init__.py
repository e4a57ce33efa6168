"""Runs on images with one label each."""
