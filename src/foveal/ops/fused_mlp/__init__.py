"""The per-token part of a block as one op. Layers reach it through `foveal.nn.fused`."""
