"""The fused MLP for frozen weights, which can be folded and packed once."""
