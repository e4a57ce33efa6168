"""A De-focus trunk as the backbone of a detector or a segmenter."""

import copy

from jaxtyping import Float
from torch import Tensor, nn

from foveal.config import checked
from foveal.errors import ConfigError
from foveal.models.defocus.classifier import DefocusClassifier
from foveal.models.defocus.patches import PatchTokenizer
from foveal.models.defocus.trunk import DefocusTrunk
from foveal.models.image_tokens import check_images, padded
from foveal.nn.options import check_sizes
from foveal.nn.pyramid import FeaturePyramid


class DenseBackbone(nn.Module):
    """Made by `foveal.dense_backbone`. Returns one feature map at the patch stride, or the pyramid's maps by name."""

    def __init__(self, tokenizer: PatchTokenizer, trunk: DefocusTrunk, out_channels: int | None) -> None:
        super().__init__()
        self.tokenizer, self.trunk = tokenizer, trunk
        self.pyramid = nn.Identity() if out_channels is None else FeaturePyramid(trunk.embed_dim, out_channels)
        self.out_channels = out_channels or trunk.embed_dim

    def forward(self, images: Float[Tensor, "b c h w"]) -> Tensor | dict[str, Tensor]:
        check_images(images, self.tokenizer.in_chans)
        rows, columns = self.tokenizer.grid(images.shape[2], images.shape[3])
        # Whole tiles. Their padding is read like any other token, as the authors have it.
        whole = padded(images, *(side * self.tokenizer.size for side in self.trunk.tile or (1, 1)))
        tokens = self.trunk(self.tokenizer(whole)).tokens
        return self.pyramid(
            tokens.features.unflatten(1, tokens.grid).narrow(1, 0, rows).narrow(2, 0, columns).permute(0, 3, 1, 2)
        )


def dense_backbone(
    model: nn.Module,
    *,
    image_size: int | tuple[int, int] | None = None,
    tile: tuple[int, int] | None = None,
    out_channels: int | None = 256,
) -> DenseBackbone:
    """Copy a De-focus model without its heads, as a backbone that torchvision's detectors take.

    Args:
        model: From `create_model`, `import_checkpoint` or `load(...).model`. It is left as it was.
        image_size: The usual size of the detector's images, for the transfer rule. Default: the model's own.
        tile: Rows and columns of patches that are read together. Default: the model's tiles, or else its whole image.
        out_channels: Channels of each level of the pyramid. None for no pyramid.
    """
    if not isinstance(model, DefocusClassifier | DenseBackbone):
        raise ConfigError(
            f"dense_backbone takes one of the defocus_ models; got {type(model).__name__}. Of what foveal.load "
            "returns, give .model, or a matcher's .model.tower."
        )
    tile = checked(tile, tuple[int, int] | None, "tile") or model.trunk.tile
    out_channels = checked(out_channels, int | None, "out_channels")
    check_sizes({"tile": tile, "out_channels": out_channels})
    model = copy.deepcopy(model)
    if isinstance(model, DefocusClassifier):
        tile = tile or model.tokenizer.grid(*model.pretrained_cfg["input_size"][1:])
        model.set_input_size(model.pretrained_cfg["input_size"][1:] if image_size is None else image_size)
    elif image_size is not None:
        raise ConfigError("A detector's backbone has its scales already. Leave out image_size.")
    model.trunk.tile, model.trunk.norm.eps, model.trunk.drop_schedule.progress = tile, 1e-5, 1.0
    return DenseBackbone(model.tokenizer, model.trunk, out_channels).to(model.trunk.like()).train(model.training)
