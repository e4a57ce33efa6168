"""What a run is on, and with which settings."""
