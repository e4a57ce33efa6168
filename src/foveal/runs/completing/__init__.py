"""Image completion: its data, its training, its results and its predictor."""
