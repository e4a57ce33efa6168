"""The trunk that runs a ViT with prompts."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.models.pretrained.vit import ViT
from foveal.models.trunk import chosen_layers
from foveal.nn.prompts import Carry, ShallowPrompts
from foveal.ops.backend import checkpoint
from foveal.ops.exported import surely_equal
from foveal.types import Encoding, Tokens

Pool = Literal["cls", "patch_mean", "prompt_mean", "patch_prompt_mean"]
# Called with a block's index, its input tokens and prompts, and what the prompts were made from.
Watcher = Callable[[int, Tensor, Tensor, tuple[Carry, Tensor] | None], None]


class PromptedViT(nn.Module):
    """Takes pixels, since a pretrained backbone owns its embedding step.

    Inside, the prompts travel apart from the tokens, and join them at the end of the sequence. Attention does not
    depend on the order, and the tokens whose outputs are needed then come first.

    Prompts compete with the patches for attention, so a larger image would dilute them. With `trained_patches`, each
    prompt counts once for every that many patches.
    """

    def __init__(self, vit: ViT, prompts: ShallowPrompts | None, *, pool: Pool, trained_patches: int = 0) -> None:
        super().__init__()
        self.vit, self.prompts, self.pool = vit, prompts, pool
        self.num_prefix, self.num_prompts = vit.shape.num_prefix, prompts.num_prompts if prompts else 0
        self.trained_patches, self.grad_checkpointing = trained_patches, False
        if (pool == "cls" and not vit.shape.class_token) or (pool == "prompt_mean" and not self.num_prompts):
            raise ConfigError(f"pool {pool} has no such token to read in this model. Use patch_mean.")

    def forward(self, images: Float[Tensor, "b c h w"], layers: Sequence[int] = ()) -> Encoding:
        """`layers` names blocks whose raw output patches to return too; -1 is the last."""
        wanted, inputs = chosen_layers(layers, len(self.vit.blocks)), {}

        def keep(block: int, tokens: Tensor, *_: object) -> None:
            if block - 1 in wanted:
                inputs[block - 1] = tokens[:, self.num_prefix :]

        tokens, prompts = self._run(self.vit.embed(images), watch=keep)
        keep(len(self.vit.blocks), tokens)
        patches = Tokens(self.vit.norm(tokens[:, self.num_prefix :]), grid=self.vit.grid_of(images))
        summary = self.vit.norm(self._pooled(tokens[:, :1], tokens[:, self.num_prefix :], prompts))
        return Encoding(summary[:, None], patches, tuple(inputs[block] for block in wanted))

    def pooled(self, images: Float[Tensor, "b c h w"]) -> Float[Tensor, "b d"]:
        """The last block runs only on the tokens that are read."""
        tokens, prompts = self._run(self.vit.embed(images), reading=self.pool)
        return self.vit.norm(self._pooled(tokens[:, :1], tokens[:, self.num_prefix :], prompts))

    def sequence(self, images: Float[Tensor, "b c h w"]) -> Float[Tensor, "b tokens d"]:
        """Prefix, prompts, patches. As in timm, the final norm is applied here, or else after a mean."""
        tokens, prompts = self._run(self.vit.embed(images))
        sequence = torch.cat([tokens[:, : self.num_prefix], prompts, tokens[:, self.num_prefix :]], 1)
        return self.vit.norm(sequence) if self.pool == "cls" else sequence

    def pool_sequence(self, sequence: Float[Tensor, "b tokens d"]) -> Float[Tensor, "b d"]:
        end = self.num_prefix + self.num_prompts
        pooled = self._pooled(sequence[:, :1], sequence[:, end:], sequence[:, self.num_prefix : end])
        return pooled if self.pool == "cls" else self.vit.norm(pooled)

    def attention_maps(self, images: Float[Tensor, "b c h w"]) -> list[Float[Tensor, "b m rows columns"]]:
        """For each block, the attention that the class token and then each prompt pays to the patches."""
        maps, grid = [], self.vit.grid_of(images)

        def look(block: int, tokens: Tensor, prompts: Tensor, _: object) -> None:
            first = tokens[:, :1] if self.vit.shape.class_token else tokens
            queries, context = torch.cat([first, prompts], 1), torch.cat([tokens, prompts], 1)
            weights = self.vit.blocks[block].attention_map(queries, context, *self._scoring(block, tokens))  # type: ignore[operator]
            # With no class token, the mean patch stands in for it.
            weights = torch.cat([weights[:, : first.shape[1]].mean(1, True), weights[:, first.shape[1] :]], 1)
            maps.append(weights[..., self.num_prefix : tokens.shape[1]].unflatten(2, grid))

        self._run(self.vit.embed(images), reading="cls", watch=look)
        return maps

    @torch.no_grad()
    def forgetting(self, images: Float[Tensor, "b c h w"]) -> float | None:
        shares = []

        def measure(block: int, tokens: Tensor, _: Tensor, source: tuple[Carry, Tensor] | None) -> None:
            if source and self.prompts:
                shares.append(self.prompts.forgetting(block, *source, tokens[:, self.num_prefix :]))

        self._run(self.vit.embed(images), reading="cls", watch=measure)
        defined = [share.float() for share in shares if share is not None]
        return float(torch.stack(defined).mean()) if defined else None

    @torch.no_grad()
    def calibrate(self, images: Float[Tensor, "b c h w"]) -> None:
        if self.prompts and self.num_prompts:
            inputs = [self.vit.embed(images)]
            for block in list(self.vit.blocks)[:-1]:
                inputs.append(block(inputs[-1], inputs[-1]))
            self.prompts.calibrate([tokens[:, self.num_prefix :] for tokens in inputs])

    def _scoring(self, block: int, tokens: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """A block's temperature, and the bias of its scores."""
        patches, bias = tokens.shape[1] - self.num_prefix, None
        if self.num_prompts and self.trained_patches and not surely_equal([self.trained_patches], [patches]):
            counts = tokens.new_full((1, self.num_prompts), patches, dtype=torch.float32)
            bias = F.pad((counts / self.trained_patches).log(), (tokens.shape[1], 0))
        return self.prompts.temperature(block) if self.prompts else None, bias

    def _pooled(self, first: Tensor, patches: Tensor, prompts: Tensor) -> Tensor:
        if self.pool == "patch_prompt_mean":
            return torch.cat([patches, prompts], 1).mean(1)
        return {"cls": first, "patch_mean": patches, "prompt_mean": prompts}[self.pool].mean(1)

    def _run(
        self, tokens: Tensor, *, reading: Pool = "patch_prompt_mean", watch: Watcher | None = None
    ) -> tuple[Tensor, Tensor]:
        """The last block's raw tokens and prompts. It leaves out those that `reading` does not need."""
        method, depth = self.prompts if self.num_prompts else None, len(self.vit.blocks)
        carry = method.start(tokens.shape[0]) if method else Carry(tokens[:, :0])
        output, source = carry.prompts, None
        for index, block in enumerate(self.vit.blocks):
            if index and method:
                source = carry, output
                carry = method(index, *source, tokens[:, self.num_prefix :])
            if watch is not None:
                watch(index, tokens, carry.prompts, source)
            context = torch.cat([tokens, carry.prompts], 1) if method else tokens
            if index < depth - 1:
                x, count = context if method and method.reads_output else tokens, tokens.shape[1]
            else:
                x = {"cls": tokens[:, :1], "patch_mean": tokens, "prompt_mean": carry.prompts}.get(reading, context)
                count = {"cls": 1, "prompt_mean": 0}.get(reading, tokens.shape[1])
            arguments = x, context, *self._scoring(index, tokens)
            x = checkpoint(block, *arguments) if self.grad_checkpointing and x.requires_grad else block(*arguments)
            tokens, output = (x, x[:, :0]) if count == x.shape[1] else x.split([count, x.shape[1] - count], 1)
        return tokens, output
