"""What a model is asked to learn. `base.Task` is what `fit` and the `Predictor` know of any of them."""
