"""The prompt methods. Each decides which prompts go into a block of a frozen ViT, from what left the one before.

VPT is by Menglin Jia and co-authors, GaPT by Seungryong Yoo and co-authors, and LSPT by Shentong Mo and co-authors.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.nn.batchwise import Dropout
from foveal.nn.prompt_coding import MemoryKind, RecurrentUnit, centroids


class ViTSizes(NamedTuple):
    """The sizes of the ViT that a prompt method needs."""

    embed_dim: int
    depth: int
    num_heads: int
    patch_size: int


class Carry(NamedTuple):
    """The recurrent state that passes from block to block. Nothing passes from image to image."""

    prompts: Float[Tensor, "b p d"]
    cell_states: tuple[Tensor, ...] = ()


class ShallowPrompts(nn.Module):
    """VPT-shallow, and the base of the others: prompts enter once, and then pass from block to block.

    A learned prompt is `scales[block]` times its parameter. The scales are 1, as in the papers, until `calibrate`.
    """

    reads_output = True  # Whether a block has to compute its prompts' outputs.
    scales: Tensor

    def __init__(self, vit_sizes: ViTSizes, /, *, num_prompts: int = 10, prompt_dropout: float = 0.0) -> None:
        super().__init__()
        self.vit_sizes, self.num_prompts, self.dropout = vit_sizes, num_prompts, Dropout(prompt_dropout)
        self.learned = self._random(1)
        self.register_buffer("scales", torch.ones(vit_sizes.depth))

    def _random(self, blocks: int) -> nn.Parameter:
        bound = (6 / (3 * self.vit_sizes.patch_size**2 + self.vit_sizes.embed_dim)) ** 0.5
        return nn.Parameter(torch.empty(blocks, self.num_prompts, self.vit_sizes.embed_dim).uniform_(-bound, bound))

    def _learned_prompts(self, block: int, batch: int) -> Float[Tensor, "b p d"]:
        return self.dropout((self.learned[block] * self.scales[block]).expand(batch, -1, -1))

    def start(self, batch: int) -> Carry:
        return Carry(self._learned_prompts(0, batch))

    def forward(self, block: int, carry: Carry, output: Tensor, patches: Tensor) -> Carry:
        """What goes into `block`, from the prompts and the patches that the block before it put out."""
        return Carry(output)

    def temperature(self, block: int) -> Tensor | None:
        return None

    def forgetting(self, block: int, carry: Carry, output: Tensor, patches: Tensor) -> Tensor | None:
        """One minus the weight of the carried state in the same step, or None where that is undefined."""
        return self.scales.new_ones(())

    @torch.no_grad()
    def calibrate(self, patches: Sequence[Float[Tensor, "b n d"]]) -> None:
        """Initialise the prompts to patch tokens sampled from each block's input, and set `scales` to their RMS.

        Such prompts barely disturb the backbone, and one learning rate then suits every block of every backbone.
        """
        for block, tokens in enumerate(x.flatten(0, 1).float() for x in patches):
            sizes = tokens.square().mean(1).sqrt().clamp(min=1e-6)
            self.scales[block] = sizes.median()  # A few tokens have huge norms.
            if block < self._sampled_blocks():
                sampled = torch.randint(len(tokens), (self.num_prompts,))
                self.learned[block] = tokens[sampled] / sizes[sampled, None]

    def _sampled_blocks(self) -> int:
        return len(self.learned)


class DeepPrompts(ShallowPrompts):
    """VPT-deep: each block has prompts of its own, and what it makes of them is thrown away."""

    reads_output = False

    def __init__(self, vit_sizes: ViTSizes, /, *, num_prompts: int = 10, prompt_dropout: float = 0.1) -> None:
        super().__init__(vit_sizes, num_prompts=num_prompts, prompt_dropout=prompt_dropout)
        self.learned = self._random(vit_sizes.depth)

    def forward(self, block: int, carry: Carry, output: Tensor, patches: Tensor) -> Carry:
        return Carry(self._learned_prompts(block, patches.shape[0]))


class GatedPrompts(ShallowPrompts):
    """GaPT: a gate mixes each block's output prompts with its input ones, and each block has a temperature."""

    def __init__(
        self,
        vit_sizes: ViTSizes,
        /,
        *,
        num_prompts: int = 10,
        prompt_dropout: float = 0.1,
        gate_init: float = 5.0,
        temperature: bool = True,
        hard_gates: bool = False,
    ) -> None:
        super().__init__(vit_sizes, num_prompts=num_prompts, prompt_dropout=prompt_dropout)
        # The paper lists the value without its sign: 5 is a gate that starts nearly shut.
        self.gates = nn.Parameter(torch.full((vit_sizes.depth - 1,), -float(gate_init)))
        self.temperatures = nn.Parameter(torch.ones(vit_sizes.depth)) if temperature else None
        self.hard_gates = hard_gates

    def _gate(self, logit: Tensor) -> Tensor:
        if not self.hard_gates:
            return logit.sigmoid()
        soft = (logit + torch.rand_like(logit).logit(1e-6) if self.training else logit).sigmoid()  # Gumbel-sigmoid.
        return (soft > 0.5).to(soft) + (soft - soft.detach())

    def forward(self, block: int, carry: Carry, output: Tensor, patches: Tensor) -> Carry:
        gate = self._gate(self.gates[block - 1])
        return Carry(gate * output + (1 - gate) * carry.prompts)

    def temperature(self, block: int) -> Tensor | None:
        if self.temperatures is None:
            return None
        value = self.temperatures[block]  # The gradient passes the clamp, or a temperature past it could never return.
        return value.detach().clamp(0.01, 10.0) + (value - value.detach())

    def forgetting(self, block: int, carry: Carry, output: Tensor, patches: Tensor) -> Tensor | None:
        return self._gate(self.gates[block - 1])

    def selection(self) -> list[float]:
        """The weight of each block's output in the prompts that the last block reads."""
        gates = self._gate(self.gates.detach()).cpu().double()
        later = F.pad((1 - gates).flip(0).cumprod(0).flip(0)[1:], (0, 1), value=1.0)
        return F.normalize(gates * later, p=1, dim=0).tolist()


class LongTermSpatialPrompts(ShallowPrompts):
    """LSPT, as we reconstruct it. The patches are added to a block's output prompts, and a recurrent unit that all
    blocks share turns the sum into the next block's prompts.

    `deep`, `gate`, `normalise` and `memory_dim` are our own additions.
    """

    def __init__(
        self,
        vit_sizes: ViTSizes,
        /,
        *,
        num_prompts: int = 10,
        prompt_dropout: float = 0.0,
        spatial: Literal["mean", "kmeans", "none"] = "mean",
        memory: Literal[MemoryKind, "none"] = "lstm",
        memory_dim: int | None = None,
        normalise: bool = False,
        deep: bool = False,
        gate: bool = False,
    ) -> None:
        super().__init__(vit_sizes, num_prompts=num_prompts, prompt_dropout=prompt_dropout)
        if gate and not deep:
            raise ConfigError("gate starts at zero, which leaves only the deep prompts. Set deep too.")
        self.spatial, self.normalise, self.deep = spatial, normalise, deep
        self.memory = (
            None if memory == "none" else RecurrentUnit(memory, vit_sizes.embed_dim, memory_dim, vit_sizes.num_heads)
        )
        self.gates = nn.Parameter(torch.zeros(vit_sizes.depth - 1)) if gate else None
        if deep:
            self.learned = self._random(vit_sizes.depth)
            self.learned.data[self._sampled_blocks() :] = 0

    def _sampled_blocks(self) -> int:
        return 1 if self.gates is None else self.vit_sizes.depth

    def _coded(self, output: Tensor, patches: Tensor) -> Tensor:
        if self.spatial == "none":
            return output
        return output + (patches.mean(1, True) if self.spatial == "mean" else centroids(patches, self.num_prompts))

    def _for_memory(self, block: int, carry: Carry, coded: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        if self.normalise:
            return F.rms_norm(coded, coded.shape[-1:]), F.rms_norm(carry.prompts, coded.shape[-1:]), carry.cell_states
        return coded / self.scales[block], carry.prompts / self.scales[block - 1], carry.cell_states

    def forward(self, block: int, carry: Carry, output: Tensor, patches: Tensor) -> Carry:
        prompts, cell_states = self._coded(output, patches), ()
        if self.memory is not None:
            hidden, cell_states = self.memory(*self._for_memory(block, carry, prompts))
            prompts = hidden.to(output.dtype) * self.scales[block]
        if self.gates is not None:
            prompts = prompts * self.gates[block - 1]
        return Carry(prompts + self._learned_prompts(block, patches.shape[0]) if self.deep else prompts, cell_states)

    def forgetting(self, block: int, carry: Carry, output: Tensor, patches: Tensor) -> Tensor | None:
        if self.memory is None:
            return super().forgetting(block, carry, output, patches)
        return self.memory.forgetting(*self._for_memory(block, carry, self._coded(output, patches)))
