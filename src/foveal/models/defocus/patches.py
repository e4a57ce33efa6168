"""Images, or pieces of them as they arrive, to tokens."""

from jaxtyping import Float
from torch import Tensor, nn

from foveal.models.image_tokens import channels_last, check_images, padded
from foveal.ops.exported import is_exporting
from foveal.types import Tokens


class PatchTokenizer(nn.Module):
    """A linear projection of each patch, with no overlap. The far edges are zero-padded to whole patches."""

    def __init__(self, embed_dim: int, *, in_chans: int = 3, patch_size: int = 16) -> None:
        super().__init__()
        self.in_chans, self.size, self.embed_dim = in_chans, patch_size, embed_dim
        self.proj = nn.Conv2d(in_chans, embed_dim, patch_size, patch_size)

    def forward(self, images: Float[Tensor, "b c h w"]) -> Tokens:
        check_images(images, self.in_chans, self.proj, min_side=0)
        images = padded(images, self.size, self.size)
        grid = self.grid(images.shape[2], images.shape[3])
        if not is_exporting() and not images.numel():
            return Tokens(images.new_empty(len(images), grid[0] * grid[1], self.embed_dim), grid=grid)
        feature_map = self.proj(channels_last(images))
        return Tokens(feature_map.permute(0, 2, 3, 1).flatten(1, 2), grid=grid)

    def grid(self, height: int, width: int) -> tuple[int, int]:
        return (height + self.size - 1) // self.size, (width + self.size - 1) // self.size
