"""The simple feature pyramid of ViTDet (Li, Mao, Girshick and He, 2022): every scale from one map."""

from jaxtyping import Float
from torch import Tensor, nn


class ChannelNorm(nn.LayerNorm):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, eps=1e-6)

    def forward(self, x: Float[Tensor, "b c h w"]) -> Float[Tensor, "b c h w"]:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class FeaturePyramid(nn.Module):
    """Maps at a quarter, a half, once and twice the input's stride, under the names that torchvision's detectors read.

    "pool" is a fifth, subsampled from the last, as torchvision's own pyramids have.
    """

    def __init__(self, dim: int, out_channels: int) -> None:
        super().__init__()
        half, quarter = max(1, dim // 2), max(1, dim // 4)
        finest = [_doubled(dim, half), ChannelNorm(half), nn.GELU(), _doubled(half, quarter)]
        scales: list[tuple[list[nn.Module], int]] = [
            (finest, quarter),
            ([_doubled(dim, half)], half),
            ([], dim),
            ([nn.MaxPool2d(2, ceil_mode=True)], dim),
        ]
        self.levels = nn.ModuleList(
            nn.Sequential(
                *resize,
                nn.Conv2d(width, out_channels, 1, bias=False),
                ChannelNorm(out_channels),
                nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
                ChannelNorm(out_channels),
            )
            for resize, width in scales
        )

    def forward(self, x: Float[Tensor, "b dim h w"]) -> dict[str, Tensor]:
        maps = {str(index): level(x) for index, level in enumerate(self.levels)}
        return maps | {"pool": [*maps.values()][-1][..., ::2, ::2]}


def _doubled(in_channels: int, out_channels: int) -> nn.Module:
    return nn.ConvTranspose2d(in_channels, out_channels, 2, 2)
