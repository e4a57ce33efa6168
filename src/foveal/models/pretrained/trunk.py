"""The trunk of every adapted model: it runs a pretrained backbone, with any prompts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.models.pretrained.injection import Attention, BlockCall
from foveal.models.pretrained.vit import ViT
from foveal.models.pretrained.wrapped import Output, Wrapped
from foveal.models.trunk import chosen_layers
from foveal.nn.inputs import check_sequence
from foveal.nn.prompts import Carry, ShallowPrompts
from foveal.ops.backend import checkpoint
from foveal.ops.exported import statically_equal
from foveal.types import Encoding, Tokens

Pool = Literal["backbone", "cls", "patch_mean", "prompt_mean", "patch_prompt_mean"]
_PLAIN_POOLERS: dict[str, Pool] = {"cls": "cls", "mean_then_norm": "patch_mean", "norm_then_mean": "patch_mean"}


class BlockInput(NamedTuple):
    """What goes into a block."""

    block: int
    tokens: Tensor
    source: tuple[Carry, Tensor] | None  # What the prompts were made from.
    # The attention to the tokens: of so many of the first tokens, and then of the prompts.
    attention: Callable[[int], Float[Tensor, "b m n"]]


Watcher = Callable[[BlockInput], None]


class BlockOutput(NamedTuple):
    """What leaves the last block, and what a library went on to make of it."""

    tokens: Tensor
    prompts: Tensor
    grid: tuple[int, int] | None
    own: Output | None = None


def default_pool(vit: ViT | Wrapped) -> Pool:
    """The backbone's own pooling, by its plain name if it has one."""
    pool = _PLAIN_POOLERS.get(vit.shape.pooler, "backbone") if isinstance(vit, ViT) else "backbone"
    return "patch_mean" if pool == "cls" and not vit.shape.class_token else pool


class PretrainedTrunk(nn.Module):
    """Takes pixels, since a pretrained backbone owns its embedding step.

    Inside, the prompts travel apart from the tokens. In our own ViT they join them at the end of the sequence, since
    attention does not depend on the order, and the tokens whose outputs are needed then come first.

    Prompts compete with the patches for attention, so a larger image would dilute them. With `trained_patches`, each
    prompt counts once for every that many patches.

    The mean patch after each block in `taps` joins the pooled feature, for the texture that the last block has lost.
    """

    def __init__(
        self,
        vit: ViT | Wrapped,
        prompts: ShallowPrompts | None,
        *,
        pool: Pool,
        trained_patches: int = 0,
        taps: Sequence[int] = (),
    ) -> None:
        super().__init__()
        shape = vit.shape
        self.vit: Any = vit
        self.prompts, self.pool = prompts, default_pool(vit) if pool == "backbone" else pool
        self.num_prefix, self.num_prompts = shape.num_prefix, prompts.num_prompts if prompts else 0
        self.trained_patches, self.grad_checkpointing = trained_patches, False
        self.layout = getattr(shape, "layout", "NLC")
        lacking = {"cls": not shape.class_token, "prompt_mean": not self.num_prompts}
        if lacking.get(self.pool) or (self.layout == "none" and self.pool != "backbone"):
            cure = "Leave out pool" if self.layout == "none" else "Use patch_mean"
            raise ConfigError(f"pool {pool} has no such token to read in this model. {cure}.")
        self.width = getattr(shape, "pooled_dim", shape.embed_dim) if self.pool == "backbone" else shape.embed_dim
        if not all(0 <= block < shape.depth - 1 for block in taps):
            raise ConfigError(f"taps must be blocks from 0 up to, and without, the last of {shape.depth}; got {taps}.")
        self.taps, self.width = tuple(taps), self.width + len(taps) * shape.embed_dim
        # Whether the last norm comes before the pooling. A mean comes first, unless the backbone's own comes second.
        means = self.pool.endswith("mean")
        self._norm_first = shape.pooler == "norm_then_mean" if means else not shape.late_norm

    def forward(
        self,
        images: Float[Tensor, "b c h w"],
        layers: Sequence[int] = (),
        *,
        wanted: Literal["patches", "pooled", "sequence"] = "patches",
        watch: Watcher | None = None,
        prompted: bool = True,
    ) -> Encoding:
        """`layers` names blocks whose raw output patches to return too; -1 is the last.

        The model's other calls come through here as well, so that hooks see them. If only the `pooled` feature is
        wanted, the last block skips the other tokens. For a `sequence`, the summary is what goes before the patches,
        and the layers are the taps' means.
        """
        depth, start = self.vit.shape.depth, self.num_prefix
        chosen, inputs = chosen_layers(layers, depth), {}

        def keep(given: BlockInput) -> None:
            if given.block - 1 in (*chosen, *self.taps):
                inputs[given.block - 1] = given.tokens[:, start:]
            if watch is not None:
                watch(given)

        method = self.prompts if self.num_prompts and prompted else None
        watcher = keep if chosen or watch or self.taps else None
        if isinstance(self.vit, ViT):
            last = self._run_fused(images, method, watcher, self.pool if wanted == "pooled" else None)
        else:
            last = self._run_wrapped(images, method, watcher)
        means = [F.layer_norm(inputs[block], inputs[block].shape[2:]).mean(1, True) for block in self.taps]
        if wanted == "sequence":
            tokens = self._tokens(last, self._norm_first)
            front = torch.cat([tokens[:, :start], self._normed(last.prompts, self._norm_first)], 1)
            return Encoding(front, Tokens(tokens[:, start:], grid=last.grid), tuple(means))
        summary = torch.cat([self._summary(last)[:, None], *means], 2) if means else self._summary(last)[:, None]
        if wanted == "pooled":
            return Encoding(summary, Tokens(summary[:, :0]))
        patches = Tokens(self._tokens(last, not self.vit.shape.late_norm)[:, start:], grid=last.grid)
        inputs[depth - 1] = last.tokens[:, start:]
        return Encoding(summary, patches, tuple(inputs[block] for block in chosen))

    def pooled(self, images: Float[Tensor, "b c h w"]) -> Float[Tensor, "b d"]:
        """A hook may read the patches, so with one they are computed too."""
        hooked = self._forward_hooks or "forward" in self.__dict__
        return (self(images) if hooked else self(images, wanted="pooled")).pooled

    def sequence(self, images: Float[Tensor, "b c h w"]) -> Any:
        """Prefix, prompts, patches, the taps' means; or feature maps, as their library has them."""
        if self.layout == "none":
            return self.vit(images).features
        front, patches, means = self(images, wanted="sequence")
        if self.layout == "NLC":
            return torch.cat([front, patches.features, *means], 1)
        maps = patches.features.unflatten(1, patches.grid)
        return maps if self.layout == "NHWC" else maps.permute(0, 3, 1, 2)

    def pool_sequence(self, features: Any) -> Float[Tensor, "b d"]:
        if self.layout != "NLC":
            return self.vit.pool(features) if self.pool == "backbone" else self._flat(features).mean(1)
        check_sequence("features", features, self.vit.shape.embed_dim, self.vit.norm)
        start, end = self.num_prefix, self.num_prefix + self.num_prompts
        features, means = features.split([features.shape[1] - len(self.taps), len(self.taps)], 1)
        if self.pool == "backbone":
            pooled = self.vit.pool(torch.cat([features[:, :start], features[:, end:]], 1))
        else:
            pooled = self._mean(features[:, :1], features[:, end:], features[:, start:end])
            pooled = self._normed(pooled, not self._norm_first)
        return torch.cat([pooled, means.flatten(1)], 1) if self.taps else pooled

    def attention_maps(self, images: Float[Tensor, "b c h w"]) -> list[Float[Tensor, "b m rows columns"]]:
        """For each block, the attention that the class token and then each prompt pays to the patches."""
        if not self.vit.shape.depth:
            raise ConfigError(
                "This backbone has no attention over all its patches, so there is no map to draw. Train on a ViT, "
                "such as the default backbone."
            )
        maps = []

        def collect(given: BlockInput) -> None:
            # With no class token, the mean patch stands in for it.
            first = 1 if self.vit.shape.class_token else given.tokens.shape[1]
            weights = given.attention(first)[..., self.num_prefix :]
            maps.append(torch.cat([weights[:, :first].mean(1, True), weights[:, first:]], 1))

        grid = self(images, watch=collect).tokens.grid
        return [weights.unflatten(2, grid) for weights in maps]

    @torch.no_grad()
    def forgetting(self, images: Float[Tensor, "b c h w"]) -> float | None:
        values = []

        def measure(given: BlockInput) -> None:
            if given.source and self.prompts:
                values.append(self.prompts.forgetting(given.block, *given.source, given.tokens[:, self.num_prefix :]))

        self(images, watch=measure)
        defined = [x.float() for x in values if x is not None]
        return float(torch.stack(defined).mean()) if defined else None

    def _normed(self, x: Tensor, wanted: bool) -> Tensor:
        return self.vit.norm(x) if wanted and self.vit.shape.depth else x

    def _tokens(self, last: BlockOutput, normed: bool) -> Tensor:
        """The library's own where they are the ones asked for."""
        if last.own is not None and self.vit.shape.depth and normed != self.vit.shape.late_norm:
            return last.own.features
        return self._normed(last.tokens, normed)

    def _flat(self, features: Any) -> Float[Tensor, "b n d"]:
        return features.flatten(2).mT if self.layout == "NCHW" else features.flatten(1, -2)

    def _summary(self, last: BlockOutput) -> Float[Tensor, "b d"]:
        if self.pool == "backbone":
            return self.vit.pool(self.vit.norm(last.tokens)) if last.own is None else last.own.pooled
        early = self._norm_first and self.pool != "cls"  # For one token the order makes no difference.
        tokens, prompts = self._normed(last.tokens, early), self._normed(last.prompts, early)
        return self._normed(self._mean(tokens[:, :1], tokens[:, self.num_prefix :], prompts), not early)

    def _mean(self, first: Tensor, patches: Tensor, prompts: Tensor) -> Tensor:
        if self.pool == "patch_prompt_mean":
            return torch.cat([patches, prompts], 1).mean(1)
        return {"cls": first, "patch_mean": patches, "prompt_mean": prompts}[self.pool].mean(1)

    def _bias(self, tokens: Tensor) -> Float[Tensor, "1 p"] | None:
        """Of the prompts' scores."""
        patches = tokens.shape[1] - self.num_prefix
        if not self.trained_patches or statically_equal([self.trained_patches], [patches]):
            return None
        return (tokens.new_full((1, self.num_prompts), patches, dtype=torch.float32) / self.trained_patches).log()

    def _run_fused(
        self, images: Tensor, method: ShallowPrompts | None, watch: Watcher | None, reading: Pool | None
    ) -> BlockOutput:
        """The last block leaves out the tokens that `reading` does not need."""
        tokens, depth = self.vit.embed(images), len(self.vit.blocks)
        carry = method.start(tokens.shape[0]) if method else Carry(tokens[:, :0])
        output, source, bias = carry.prompts, None, self._bias(tokens) if method else None
        bias = None if bias is None else F.pad(bias, (tokens.shape[1], 0))
        tempered = method or (None if self.num_prompts else self.prompts)
        for index, block in enumerate(self.vit.blocks):
            if index and method:
                source = carry, output
                carry = method(index, *source, tokens[:, self.num_prefix :])
            context = torch.cat([tokens, carry.prompts], 1) if method else tokens
            scoring = tempered.temperature(index) if tempered else None, bias
            if watch is not None:
                watch(
                    BlockInput(index, tokens, source, partial(_fused_attention, block, tokens, carry.prompts, scoring))
                )
            x, count = context, tokens.shape[1]
            if index < depth - 1:
                x = context if method and method.reads_output else tokens
            elif reading == "cls" or (reading == "backbone" and self.vit.shape.pooler != "attention"):
                count = 1 if reading == "cls" else self.num_prefix
                x = tokens[:, :count]
            elif reading in ("backbone", "patch_mean", "prompt_mean"):
                x, count = (carry.prompts, 0) if reading == "prompt_mean" else (tokens, count)
            arguments = x, context, *scoring
            x = checkpoint(block, *arguments) if self.grad_checkpointing and x.requires_grad else block(*arguments)
            tokens, output = (x, x[:, :0]) if count == x.shape[1] else x.split([count, x.shape[1] - count], 1)
        return BlockOutput(tokens, output, self.vit.grid_of(images))

    def _run_wrapped(self, images: Tensor, method: ShallowPrompts | None, watch: Watcher | None) -> BlockOutput:
        start, count = self.num_prefix, self.num_prompts if method else 0
        tempered = method or (None if self.num_prompts else self.prompts)
        passed: list[Any] = []  # The last block's tokens, the prompts that went into it, and those that left it.

        def step(index: int, block: BlockCall, tokens: Tensor) -> Tensor:
            carry, source = Carry(tokens[:, :0]), (passed[1], passed[2]) if index and method else None
            if method:
                carry = method(index, *source, tokens[:, start:]) if source else method.start(tokens.shape[0])
            x = torch.cat([tokens[:, :start], carry.prompts.to(tokens), tokens[:, start:]], 1) if method else tokens
            scoring = tempered.temperature(index) if tempered else None, self._bias(tokens) if method else None
            attention = Attention(x.shape[1], start, count, *scoring, keep=bool(watch)) if tempered or watch else None
            again = self.grad_checkpointing and torch.is_grad_enabled()
            x = checkpoint(block, x, attention) if again else block(x, attention)
            if watch is not None and attention is not None:
                watch(BlockInput(index, tokens, source, partial(_wrapped_attention, attention)))
            tokens = torch.cat([x[:, :start], x[:, start + count :]], 1) if method else x
            passed[:] = tokens, carry, x[:, start : start + count]
            return tokens

        own = self.vit(images, step)
        if self.layout == "none":
            return BlockOutput(own.pooled[:, None], own.pooled[:, None][:, :0], None, own)
        if self.layout == "NLC":
            grid = self.vit.grid_of(images)
        else:
            grid = tuple(own.features.shape[2:] if self.layout == "NCHW" else own.features.shape[1:3])
        tokens = passed[0] if passed else self._flat(own.features)
        return BlockOutput(tokens, passed[2] if passed else tokens[:, :0], grid, own)


def _fused_attention(block: Any, tokens: Tensor, prompts: Tensor, scoring: tuple[Any, Any], first: int) -> Tensor:
    queries, context = torch.cat([tokens[:, :first], prompts], 1), torch.cat([tokens, prompts], 1)
    return block.attention_map(queries, context, *scoring)[..., : tokens.shape[1]]


def _wrapped_attention(attention: Attention, first: int) -> Tensor:
    weights, start, end = attention.weights(), attention.start, attention.start + attention.count
    weights = torch.cat([weights[..., :start], weights[..., end:]], 2)
    return torch.cat([torch.cat([weights[:, :start], weights[:, end:]], 1)[:, :first], weights[:, start:end]], 1)
