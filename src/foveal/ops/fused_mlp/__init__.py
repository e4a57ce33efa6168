"""LayerNorm, an MLP or one linear layer, and a residual as one op. Layers call it through `foveal.nn.fused`."""
