"""A built tree: its projected keys and values, their file, and their growth."""

import mmap as mapping
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from foveal.errors import ModelError
from foveal.ops.tree.layout import Layout
from foveal.ops.tree.reference import Tree

_FORMAT = "foveal tree memory 1"
_HUGE_PAGE = 2 << 20


class Nodes(NamedTuple):
    vectors: Float[Tensor, "b n dim"]  # Zeros where not valid.
    valid: Bool[Tensor, "b n"] | None


class Patch(NamedTuple):
    """Consecutive rows of the table."""

    start: int
    table: Tensor
    valid: Tensor | None


def blank_tree(layout: Layout, batch: int, width: int, like: Tensor, *, masked: bool) -> Tree:
    """A tree of zeros that may be written to in any mode.

    A query touches a new page on every level, so a large table asks for huge pages, of which few are needed.
    """
    rows = layout.offsets[-1]
    size = batch * rows * width * like.element_size()
    with torch.inference_mode(False):
        if like.device.type == "cpu" and size >= _HUGE_PAGE and hasattr(mapping, "MADV_HUGEPAGE"):
            pages = mapping.mmap(-1, size, flags=mapping.MAP_PRIVATE | mapping.MAP_ANONYMOUS)
            with suppress(OSError):
                pages.madvise(mapping.MADV_HUGEPAGE)
            table = torch.frombuffer(pages, dtype=like.dtype).view(batch, rows, width)
        else:
            table = torch.zeros(batch, rows, width, dtype=like.dtype, device=like.device)
        return Tree(layout, table, torch.zeros(batch, rows, dtype=torch.bool, device=like.device) if masked else None)


def _copied(old: Tree, layout: Layout, *, masked: bool) -> Tree:
    new = blank_tree(layout, len(old.table), old.table.shape[2], old.table, masked=masked)
    for size, source, target in zip(old.layout.sizes, old.layout.offsets, layout.offsets, strict=False):
        new.table[:, target : target + size] = old.table[:, source : source + size]
        if new.valid is not None:
            new.valid[:, target : target + size] = True if old.valid is None else old.valid[:, source : source + size]
    return new


def _write(tree: Tree, patch: Patch) -> Patch:
    """Returns the patch that undoes this one."""
    rows = slice(patch.start, patch.start + patch.table.shape[1])
    undo = Patch(patch.start, tree.table[:, rows].clone(), None if tree.valid is None else tree.valid[:, rows].clone())
    tree.table[:, rows] = patch.table
    if tree.valid is not None and patch.valid is not None:
        tree.valid[:, rows] = patch.valid
    return undo


class TreeMemory:
    """What `TreeCrossAttention.build` returns. It belongs to the layer's weights as they were then.

    `len(memory)` is the number of tokens, and `tokens_read` the most nodes that one query attends to.
    """

    def __init__(
        self,
        tree: Tree,
        branching: int,
        *,
        order: Int[Tensor, "b n"] | None = None,
        origin: Tensor | None = None,
        waiting: Sequence[Nodes] = (),
    ) -> None:
        self._tree, self._branching, self._order = tree, branching, order
        self._origin = origin  # Of the boxes' coordinates.
        self._in_a_graph = False  # Whether a backward pass may yet need the table as it is.
        # For each level, the finished nodes whose parent is not. They are all that `append` needs of the past.
        self._waiting = list(waiting)
        # Memories that grew from one another share a table. All but one know only how they differ from a neighbour.
        self._difference: tuple[TreeMemory, list[Patch]] | None = None

    def __len__(self) -> int:
        return self._tree.layout.length

    def __repr__(self) -> str:
        batch, _, width = self._tree.table.shape
        return f"TreeMemory(batch={batch}, tokens={len(self)}, dim={width // 2}, branching={self._branching})"

    @property
    def tokens_read(self) -> int:
        return self._tree.layout.most_read

    def to(self, device: torch.device | str) -> "TreeMemory":
        """A copy on a device, which shares nothing with this memory."""

        def moved(x: Tensor | None) -> Tensor | None:
            with torch.inference_mode(False):
                return None if x is None else x.to(device, copy=True)

        layout, *tensors = self._current()
        waiting = [Nodes(*map(moved, nodes)) for nodes in self._waiting]  # type: ignore[arg-type]
        tree = Tree(layout, *map(moved, tensors))  # type: ignore[arg-type]
        return TreeMemory(tree, self._branching, order=moved(self._order), origin=moved(self._origin), waiting=waiting)

    def _current(self) -> Tree:
        """The tree, after making the shared table this memory's."""
        if self._difference is not None:
            chain = [self]
            while chain[-1]._difference is not None:
                chain.append(chain[-1]._difference[0])
            for memory in reversed(chain[:-1]):
                assert memory._difference is not None
                holder, patches = memory._difference
                holder._difference = memory, [_write(memory._tree, patch) for patch in patches]
                memory._difference = None
        return self._tree

    def _grown(self, length: int, levels: Sequence[Patch], waiting: Sequence[Nodes]) -> "TreeMemory":
        """A longer memory. `levels` has a patch for each level, whose start counts within that level."""
        tree, masked = self._current(), levels[0].valid is not None
        layout = tree.layout._replace(length=length)
        shared = length <= layout.capacity and masked == (tree.valid is not None) and not self._in_a_graph
        if not shared:  # Doubling spreads the cost of the copies to a constant for each token.
            layout = Layout.fitting(length, 2 * length, self._branching)
            tree = _copied(tree, layout, masked=masked)
        grown = TreeMemory(tree._replace(layout=layout), self._branching, waiting=waiting)
        placed = zip(levels, layout.offsets, strict=False)
        undo = [_write(tree, patch._replace(start=patch.start + offset)) for patch, offset in placed]
        if shared:
            self._difference = grown, undo
        return grown

    @torch.no_grad()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, which holds no code and no gradient."""
        tree, path = self._current(), Path(path).expanduser()
        tight = Layout.fitting(len(self), len(self), self._branching)
        tree = tree if tree.layout == tight else _copied(tree, tight, masked=tree.valid is not None)
        tensors = {"table": tree.table, "valid": tree.valid, "boxes": tree.boxes, "order": self._order}
        tensors["origin"] = self._origin
        for level, nodes in enumerate(self._waiting):
            tensors |= {f"waiting.{level}.{name}": x for name, x in nodes._asdict().items()}
        present = {name: x.detach().cpu().contiguous() for name, x in tensors.items() if x is not None}
        facts = {"format": _FORMAT, "length": str(len(self)), "branching": str(self._branching)}
        aside = path.with_name(f".{path.name}.partial")  # The old file may be mapped, even by this memory.
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            safetensors.torch.save_file(present, aside, facts)
            os.replace(aside, path)
        except (OSError, safetensors.SafetensorError) as error:
            with suppress(OSError):
                aside.unlink()
            raise ModelError(f"Cannot write {path}: {error}. Make room, or choose another file.") from error

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, mmap: bool = False) -> "TreeMemory":
        """Read a saved memory onto the CPU. With `mmap`, only the pages that queries reach are ever read."""
        try:
            with safetensors.safe_open(Path(path).expanduser(), "pt") as file:
                facts = file.metadata() or {}
                if facts.get("format") != _FORMAT:
                    raise ValueError("it is not a tree memory of this version of foveal")
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return cls._checked(tensors, int(facts["length"]), int(facts["branching"]), mmap=mmap)
        except (OSError, ValueError, LookupError, safetensors.SafetensorError) as error:
            raise ModelError(f"Cannot read {path}: {error}. Give a file that TreeMemory.save wrote.") from error

    @classmethod
    def _checked(cls, tensors: dict[str, Tensor], length: int, branching: int, *, mmap: bool) -> "TreeMemory":
        table = tensors.pop("table")
        if table.ndim != 3 or not table.is_floating_point() or branching < 2 or not 0 <= length <= table.shape[1]:
            raise ValueError("its sizes are out of range")
        layout, (batch, rows, width) = Layout.fitting(length, length, branching), table.shape

        def take(name: str, dtype: torch.dtype | None, *shape: int, needed: bool = False) -> Tensor | None:
            x = tensors.pop(name) if needed else tensors.pop(name, None)
            if x is not None and (x.shape != (batch, *shape) or dtype not in (None, x.dtype)):
                raise ValueError(f"its {name} does not fit its table")
            return x if x is None or mmap else x.clone()

        valid, order = take("valid", torch.bool, rows), take("order", torch.long, length)
        axes = tensors["origin"].numel() // max(1, batch) if "origin" in tensors else 0
        origin, boxes = take("origin", None, 1, axes), take("boxes", None, rows, 2 * axes + 1, needed=axes > 0)
        if rows != layout.offsets[-1] or (order is not None and ((order < 0) | (order >= length)).any()):
            raise ValueError("its table does not fit its length")
        waiting: list[Nodes] = []
        while order is None and (finished := length // branching ** len(waiting)):
            name, count = f"waiting.{len(waiting)}", finished % branching
            vectors = take(f"{name}.vectors", None, count, width // 2, needed=True)
            assert vectors is not None
            waiting.append(Nodes(vectors, take(f"{name}.valid", torch.bool, count, needed=valid is not None)))
        if not mmap:
            table = blank_tree(layout, batch, width, table, masked=False).table.copy_(table)
        return cls(Tree(layout, table, valid, boxes), branching, order=order, origin=origin, waiting=waiting)
