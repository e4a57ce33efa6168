"""Training and scoring on WebDataset shards, with the trainers of images and of captions."""
