"""Plots and the HTML page. Nothing here loads torch or writes a file."""
