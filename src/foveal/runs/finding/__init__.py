"""Finding objects from an example: the search, its training, its scores and its predictor."""
