"""What the runs and the predictors of images share, whatever their labels."""
