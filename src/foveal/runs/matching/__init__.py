"""Image-text matching: its training, its results and its predictor."""
