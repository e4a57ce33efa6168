"""The token map for weights that do not train, which can be folded and packed once."""
