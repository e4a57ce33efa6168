"""OWL-ViT's image tower and its two heads (Minderer et al., 2022), on our ViT. The text tower is never read."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from foveal.errors import ConfigError, ModelError
from foveal.models.detector.catalogue import DEFAULT_OWL
from foveal.models.detector.siglip import SiglipTower
from foveal.models.pretrained.hub import Repository
from foveal.models.pretrained.libraries import require_fit
from foveal.models.pretrained.preprocessing import CLIP_MEAN, CLIP_STD
from foveal.models.pretrained.vit import Architecture, ViT
from foveal.nn.frozen import FrozenMLP
from foveal.nn.options import check_sizes

OWL_MEAN, OWL_STD = CLIP_MEAN, CLIP_STD
_TOWER = "owlvit.vision_model."
_OTHER_TOWER = "owlvit.text_", "owlvit.visual_projection.", "owlvit.logit_scale"  # And what joins it to this one.
_KINDS, _EMBEDDINGS = ("weight", "bias"), ("patch_embedding.weight", "position_embedding.weight", "class_embedding")


class OwlOutput(NamedTuple):
    """OWL-ViT's output for each patch. Its logit for a query q is (cos(embedding, q) + shift) * scale."""

    embeddings: Float[Tensor, "b n e"]
    boxes: Float[Tensor, "b n 4"]  # Centre and size, as fractions of the image.
    shift: Float[Tensor, "b n"]
    scale: Float[Tensor, "b n"]


class OwlTower(nn.Module):
    def __init__(self, shape: Architecture, class_dim: int) -> None:
        super().__init__()
        dim = shape.embed_dim
        self.vit, self.merged_norm = ViT(shape), nn.LayerNorm(dim, shape.eps)
        self.embedding, self.shift_scale = nn.Linear(dim, class_dim), nn.Linear(dim, 2)
        self.box1, self.box2, self.box3 = nn.Linear(dim, dim), nn.Linear(dim, dim), nn.Linear(dim, 4)
        self._maps = {"box": FrozenMLP(), "embedding": FrozenMLP()}
        self.second: SiglipTower | None = None  # It is held here so that one fingerprint covers both.

    def forward(
        self, images: Float[Tensor, "b 3 h w"], real: Bool[Tensor, "b rows columns"] | None = None
    ) -> OwlOutput:
        """An image smaller than the trained size is read as its top left corner, with no tokens for the rest.

        OWL-ViT was trained on padded images and mosaics, so its boxes stay sharp that way. Resized positions blur them.
        In a padded batch, `real` marks the patches that each image fills.
        """
        (rows, columns), full = self.vit.grid_of(images), self.vit.shape.grid
        if rows > full[0] or columns > full[1]:
            raise ConfigError(f"This OWL-ViT has positions for {full[0]} × {full[1]} patches; got {rows} × {columns}.")
        x = self.vit.embed(images, self.vit.positions[:rows, :columns])
        bias: Tensor | None = None
        sizes: Any = rows, columns
        if real is not None:
            bias = F.pad(torch.where(real.flatten(1), 0.0, -torch.inf), (len(self.vit.prefix), 0))[:, None, None]
            sizes = real[:, :, 0].sum(1, keepdim=True), real[:, 0].sum(1, keepdim=True)
        for block in self.vit.blocks:
            x = block(x, x, bias=bias)
        x = self.vit.norm(x)
        x = self.merged_norm(x[:, 1:] * x[:, :1])
        shift, scale = self.shift_scale(x).unbind(2)
        boxes = self.box3(F.gelu(self._maps["box"](x, self.box1, second=self.box2)))
        boxes = (boxes + _default_boxes(rows, columns, full, x.device)).sigmoid()
        boxes = torch.stack([side * (full[1 - i % 2] / sizes[1 - i % 2]) for i, side in enumerate(boxes.unbind(2))], 2)
        return OwlOutput(self._maps["embedding"](x, self.embedding), boxes, shift, F.elu(scale) + 1)


def _default_boxes(rows: int, columns: int, full: tuple[int, int], device: torch.device) -> Float[Tensor, "n 4"]:
    """The logits of each patch's default box: one patch in size, centred on its lower right corner."""
    down, across = (torch.arange(1, count + 1, device=device) for count in (rows, columns))
    x, y = (side.flatten() for side in torch.meshgrid(across / full[1], down / full[0], indexing="xy"))
    boxes = torch.stack([x, y, torch.full_like(x, 1 / full[1]), torch.full_like(y, 1 / full[0])], 1)
    return (boxes + 1e-4).log() - (1e-4 - boxes).log1p()


def open_owl(files: Repository, config: dict[str, Any], *, strict: bool = True) -> OwlTower:
    """Frozen, in float32. The file is read by its key names, which spares the import of transformers.

    If `strict`, the weights must be just those of the model that `config` describes.
    """
    stored = files.weights()
    if "box_head.dense0.weight" not in stored:
        raise ModelError(f"{files.name} has no box head. Give an OwlViTForObjectDetection, such as {DEFAULT_OWL}.")
    with files.loading():
        vision = config.get("vision_config") or {}
        depth = sum(key.startswith(_TOWER) and key.endswith("fc1.weight") for key in stored)
        if strict:
            check_sizes({"depth": (depth := vision.get("num_hidden_layers", 12))})
            own = {f"{name}.{kind}" for names in _layers(depth).values() for name in names for kind in _KINDS}
            own |= {f"{_TOWER}embeddings.{name}" for name in _EMBEDDINGS}
            left = [key for key in stored.keys() - own if not key.startswith(_OTHER_TOWER)]
            require_fit(files, own - stored.keys(), [key for key in left if not key.endswith("position_ids")])
        found = _renamed(stored, depth)
        dim, _, side, _ = stored[f"{_TOWER}embeddings.patch_embedding.weight"].shape
        shape = Architecture(
            embed_dim=dim,
            depth=depth,
            num_heads=vision.get("num_attention_heads", 12),
            hidden_dim=len(found["vit.blocks.0.fc1.weight"]),
            patch_size=side,
            grid=(len(found["vit.positions"]),) * 2,
            pre_norm=True,
            layer_scale=False,
            activation={"quick_gelu": "quick_gelu", "gelu": "gelu"}[vision.get("hidden_act", "quick_gelu")],  # type: ignore[arg-type]
            eps=vision.get("layer_norm_eps", 1e-5),
        )
        with torch.device("meta"):
            tower = OwlTower(shape, len(found["embedding.weight"]))
        tower.load_state_dict({key: weight.float() for key, weight in found.items()}, assign=True)
    return tower.requires_grad_(False).eval()


def _layers(depth: int) -> dict[str, list[str]]:
    """For each of our layers, the checkpoint's layers that are concatenated into it."""
    layers = {
        "vit.norm_pre": [f"{_TOWER}pre_layernorm"],
        "vit.norm": [f"{_TOWER}post_layernorm"],
        "merged_norm": ["layer_norm"],
        "embedding": ["class_head.dense0"],
        "shift_scale": ["class_head.logit_shift", "class_head.logit_scale"],
        **{f"box{index + 1}": [f"box_head.dense{index}"] for index in range(3)},
    }
    parts = {
        "norm1": ["layer_norm1"],
        "norm2": ["layer_norm2"],
        "query": ["self_attn.q_proj"],
        "key_value": ["self_attn.k_proj", "self_attn.v_proj"],
        "proj": ["self_attn.out_proj"],
        "fc1": ["mlp.fc1"],
        "fc2": ["mlp.fc2"],
    }
    for index in range(depth):
        at = f"{_TOWER}encoder.layers.{index}."
        layers |= {f"vit.blocks.{index}.{ours}": [at + part for part in theirs] for ours, theirs in parts.items()}
    return layers


def _renamed(stored: dict[str, Tensor], depth: int) -> dict[str, Tensor]:
    found = {}
    for ours, theirs in _layers(depth).items():
        for kind in _KINDS:
            pieces = [stored[f"{name}.{kind}"] for name in theirs]
            found[f"{ours}.{kind}"] = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    patches, positions, first = (stored[f"{_TOWER}embeddings.{name}"] for name in _EMBEDDINGS)
    side = round((len(positions) - 1) ** 0.5)
    return found | {
        "vit.patch_embed.weight": patches.flatten(1),
        "vit.patch_embed.bias": patches.new_zeros(len(patches)),
        "vit.prefix": first[None],
        "vit.prefix_positions": positions[:1],
        "vit.positions": positions[1:].unflatten(0, (side, side)),
    }
