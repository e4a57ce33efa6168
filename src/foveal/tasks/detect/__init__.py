"""Finding objects from an example: the search, its training and its scores."""
