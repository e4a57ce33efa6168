"""A built tree: its projected keys and values, and their growth."""

import mmap as mapping
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from foveal.nn import tree_file
from foveal.nn.tree_file import Builder
from foveal.ops.tree.layout import Layout
from foveal.ops.tree.reference import Tree

_HUGE_PAGE = 2 << 20
_UNKNOWN = Builder()
_A_COPY = -1  # Among a table's users, where the others are threads.

_lock = threading.RLock()  # Held to change a table, or who uses it. Queries run without it.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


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
    rows = layout.offsets()[-1]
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
    for size, source, target in zip(old.layout.sizes(), old.layout.offsets(), layout.offsets(), strict=False):
        new.table[:, target : target + size] = old.table[:, source : source + size]
        if new.valid is not None:
            new.valid[:, target : target + size] = True if old.valid is None else old.valid[:, source : source + size]
    return new


def _cloned(old: Tree) -> Tree:
    new = blank_tree(old.layout, len(old.table), old.table.shape[2], old.table, masked=old.valid is not None)
    new.table.copy_(old.table)
    if new.valid is not None and old.valid is not None:
        new.valid.copy_(old.valid)
    return new._replace(boxes=old.boxes)


def _write(tree: Tree, patch: Patch) -> Patch:
    """Returns the patch that undoes this one."""
    rows = slice(patch.start, patch.start + patch.table.shape[1])
    undo = Patch(patch.start, tree.table[:, rows].clone(), None if tree.valid is None else tree.valid[:, rows].clone())
    tree.table[:, rows] = patch.table
    if tree.valid is not None and patch.valid is not None:
        tree.valid[:, rows] = patch.valid
    return undo


class TreeMemory:
    """What `TreeCrossAttention.build` returns. Only the weights that built it may read it.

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
        builder: Builder = _UNKNOWN,
    ) -> None:
        self._tree, self._branching, self._order, self._builder = tree, branching, order, builder
        self._origin = origin  # The origin of the boxes' coordinates.
        self._in_a_graph = False  # Whether a backward pass may yet need the table as it is.
        # For each level, the finished nodes whose parent is not. They are all that `append` needs of the past.
        self._waiting = list(waiting)
        # Memories that grew from one another share a table. All but one know only how they differ from a neighbour.
        self._difference: tuple[TreeMemory, list[Patch]] | None = None
        # That one knows who has used the table. Once there are two, either may be reading, so it never changes again.
        self._users: tuple[int, ...] = ()

    def __len__(self) -> int:
        return self._tree.layout.length

    def __repr__(self) -> str:
        batch, _, width = self._tree.table.shape
        return f"TreeMemory(batch={batch}, tokens={len(self)}, dim={width // 2}, branching={self._branching})"

    def __getstate__(self) -> dict[str, Any]:
        """A shallow copy shares the table, and so does one that torch sends to another process."""
        with _lock:
            self._current()
            self._add_user(_A_COPY)
            return dict(self.__dict__)

    @property
    def tokens_read(self) -> int:
        return self._tree.layout.most_read()

    def to(self, device: torch.device | str) -> "TreeMemory":
        """A copy on a device, which shares nothing with this memory."""

        def moved(x: Tensor | None) -> Tensor | None:
            with torch.inference_mode(False):
                return None if x is None else x.to(device, copy=True)

        layout, *tensors = self._current()
        waiting = [Nodes(*map(moved, nodes)) for nodes in self._waiting]  # type: ignore[arg-type]
        tree = Tree(layout, *map(moved, tensors))  # type: ignore[arg-type]
        order, origin = moved(self._order), moved(self._origin)
        return TreeMemory(tree, self._branching, order=order, origin=origin, waiting=waiting, builder=self._builder)

    def _current(self) -> Tree:
        """The tree, with a table that is this memory's and that no other thread will change."""
        if torch.compiler.is_compiling():  # The compiler can trace neither a lock nor a thread's number.
            self._take_table(None)
        elif threading.get_ident() not in self._users:  # Only a table's holder has users.
            with _lock:
                self._take_table(threading.get_ident())
                self._add_user(threading.get_ident())
        return self._tree

    def _add_user(self, user: int) -> None:
        if user not in self._users:
            self._users = (*self._users, user)

    def _may_change(self, user: int | None) -> bool:
        """Whether the table that this memory holds may be written to."""
        return not self._in_a_graph and all(other == user for other in self._users)

    def _take_table(self, user: int | None) -> None:
        """Undo the differences between the table's holder and this memory: in place, or else in a copy."""
        if self._difference is None:
            return
        steps, holder = [], self
        while holder._difference is not None:
            steps.append((holder, holder._difference[1]))
            holder = holder._difference[0]
        in_place = holder._may_change(user)
        tree = holder._tree if in_place else _cloned(holder._tree)
        for memory, patches in reversed(steps):
            undo = [_write(tree, patch) for patch in patches]
            if in_place:
                holder._users, holder._difference, holder = (), (memory, undo), memory
        self._tree, self._difference = tree._replace(layout=self._tree.layout), None

    def _grown(self, length: int, levels: Sequence[Patch], waiting: Sequence[Nodes]) -> "TreeMemory":
        """A longer memory. `levels` has a patch for each level, whose start counts within that level."""
        with _lock:
            tree, masked = self._current(), levels[0].valid is not None
            layout = tree.layout._replace(length=length)
            fits = length <= layout.capacity and masked == (tree.valid is not None)
            shared = fits and self._may_change(threading.get_ident())
            if not shared:  # Doubling spreads the cost of the copies to a constant for each token.
                layout = Layout.fitting(length, 2 * length, self._branching)
                tree = _copied(tree, layout, masked=masked)
            grown = TreeMemory(tree._replace(layout=layout), self._branching, waiting=waiting, builder=self._builder)
            placed = zip(levels, layout.offsets(), strict=False)
            undo = [_write(tree, patch._replace(start=patch.start + offset)) for patch, offset in placed]
            if shared:
                grown._users, self._users, self._difference = self._users, (), (grown, undo)
            return grown

    @torch.no_grad()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, which holds no code and no gradient."""
        tree, tight = self._current(), Layout.fitting(len(self), len(self), self._branching)
        tree = tree if tree.layout == tight else _copied(tree, tight, masked=tree.valid is not None)
        contents = tree_file.Contents(tree, self._branching, self._order, self._origin, self._waiting, self._builder)
        tree_file.write(Path(path).expanduser(), contents)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, mmap: bool = False) -> "TreeMemory":
        """Read a saved memory onto the CPU. With `mmap`, only the pages of the table that queries reach are read."""
        tree, branching, order, origin, waiting, builder = tree_file.read(Path(path).expanduser(), mmap=mmap)
        nodes = [Nodes(*level) for level in waiting]
        return cls(
            tree if mmap else _cloned(tree), branching, order=order, origin=origin, waiting=nodes, builder=builder
        )
