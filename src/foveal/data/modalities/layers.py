"""Which layers `explain` draws."""

from foveal.config import checked
from foveal.errors import ConfigError


def captions_of(depth: int, layer: int | None) -> dict[int, str]:
    layer = checked(layer, int | None, "layer")
    if layer is not None and not -depth <= layer < depth:
        raise ConfigError(f"The model has layers 0 to {depth - 1}, and no layer {layer}.")
    return {i: f"layer {i} (0 to {depth - 1})" for i in (range(depth) if layer is None else [layer % depth])}
