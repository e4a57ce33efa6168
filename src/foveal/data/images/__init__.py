"""Image files: decoded, surveyed, compared, fitted to a model and augmented."""
