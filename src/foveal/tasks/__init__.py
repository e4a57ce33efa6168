"""What a model is asked to learn: the loss, the scores and the decoding of each task."""
