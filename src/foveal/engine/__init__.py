"""Training and prediction for any task: `fit`, its loop, and the `Predictor`."""
