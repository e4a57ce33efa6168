"""Whole jobs: the training loop, the model folder, the predictor and the measurements."""
