"""De-focus Mamba, ViT and RetNet (Tao et al., 2024): images read as one-way sequences."""
