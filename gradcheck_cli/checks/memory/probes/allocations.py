"""Places, poisons and lists the storages of one call."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, UntypedStorage

from gradcheck_cli.checks.memory.data import Allocation, Poison, Role, Setup
from gradcheck_cli.checks.memory.probes.arena import Arena
from gradcheck_cli.checks.memory.probes.pages import CannotGuard
from gradcheck_cli.isolation.messages import Place, Stage
from gradcheck_cli.native.faults import NativeFrame, callers_of_torch
from gradcheck_cli.native.stack import native_stack
from gradcheck_cli.ops.tensors import dtype_name, is_inexact
from gradcheck_cli.system.frames import user_frame
from gradcheck_cli.torch_internals import is_zero_tensor, storage_at

_FLOATS: dict[Poison, float] = {"zero": 0.0, "nan": math.nan, "finite": 200.0}  # fits every float type
_INTEGERS: dict[Poison, int] = {"zero": 0, "nan": 1, "finite": 2}  # likely to be valid indices
_BYTES: dict[Poison, int] = {"zero": 0, "nan": 0xFF, "finite": 0x41}  # NaN or finite as any float type
_CANARIES = 13


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is just a strided window on one storage."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta or is_zero_tensor(tensor))
    )


def as_vector(storage: UntypedStorage, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Returns the whole storage as a vector."""
    empty = torch.empty(0, dtype=dtype, device=storage.device)
    return empty.set_(storage, 0, (storage.nbytes() // dtype.itemsize,), (1,))


def repoint(tensor: Tensor, storage: UntypedStorage, shift: int = 0) -> None:
    """Moves the tensor, in place, onto another storage, `shift` bytes further in."""
    offset = tensor.storage_offset() + shift // tensor.element_size()
    tensor.set_(storage, offset, tensor.shape, tensor.stride())


@dataclass
class Allocations:
    """The storages of one call, in the order in which they are made."""

    arena: Arena | None
    setup: Setup
    announce: Callable[[Allocation], object] | None = None  # gets each with its line, which is slow to find
    # The positions of those that are left to torch, since a guarded storage cannot be freed or grown.
    resized: set[int] = field(default_factory=set)
    entries: list[Allocation] = field(default_factory=list)
    unwritten: int = 0  # how many the op itself must fill
    unguarded: str | None = None  # why some met no guard
    damage: tuple[Allocation, int, Stage] | None = None  # a write into the slack, with its offset in bytes
    # Each position with its slack and canary. Holding the storage keeps that slack its own.
    _slack: list[tuple[int, Tensor, int, UntypedStorage]] = field(default_factory=list)

    def guards(self, tensor: Tensor) -> bool:
        return self.arena is not None and self.arena.block_of(tensor.untyped_storage()) is not None

    def admit(
        self, tensor: Tensor, role: Role, name: str, *, written: int | None = None, place: Place | None = None
    ) -> UntypedStorage:
        """Returns a guarded copy of the tensor's storage, or that storage itself if there is no guard.

        Only the first `written` bytes hold values; the rest is poisoned.
        """
        source = tensor.untyped_storage()
        if not source.nbytes():
            return source
        storage = self._lend(source)
        if storage is not source and written != 0:
            storage.copy_(source)
        if written is not None:
            self._poison(as_vector(storage, tensor.dtype)[written // tensor.element_size() :])
        self._enter(tensor, storage, role, name, place)
        return storage

    def poison_in_place(self, tensor: Tensor, name: str) -> None:
        self._poison(tensor)
        self._enter(tensor, tensor.untyped_storage(), "scratch", name, None)

    def _lend(self, source: UntypedStorage) -> UntypedStorage:
        """Returns a guarded storage of the same size with a canary in its slack, or else the source."""
        setup = self.setup
        if self.arena is None or setup.side is None or source.device != self.arena.device:
            return source
        if len(self.entries) in self.resized:
            self.unguarded = "the op resizes their storages"
            return source
        guarded = setup.guarded is None or len(self.entries) < setup.guarded
        try:
            storage = self.arena.lend(source.nbytes(), setup.side, setup.alignment, guarded=guarded)
        except CannotGuard as reason:
            self.unguarded = str(reason)
            return source
        if setup.side == "end" and (spare := -storage.nbytes() % setup.alignment):
            poison = self._poison_for("slack")
            # Each its own, or a kernel that copies one tensor's slack into another's would leave no mark.
            canary = _BYTES[poison] + (len(self.entries) % _CANARIES if poison == "finite" else 0)
            slack = as_vector(storage_at(storage.data_ptr() + storage.nbytes(), storage.device, spare))
            slack.fill_(canary)
            self._slack.append((len(self.entries), slack, canary, storage))
        return storage

    def _poison_for(self, target: str) -> Poison:
        setup = self.setup
        chosen = setup.target == target and (setup.poisoned is None or len(self.entries) < setup.poisoned)
        return setup.poison if chosen else "zero"

    def _poison(self, values: Tensor) -> None:
        self.unwritten += 1
        poison = self._poison_for("contents")
        if values.is_complex():
            values.fill_(complex(_FLOATS[poison], _FLOATS[poison]))
        elif is_inexact(values):
            values.fill_(_FLOATS[poison])
            if poison == "finite":
                values.flatten()[1::2].neg_()  # a running minimum ignores NaN and large numbers alike
        else:
            # Bytes are most often a workspace, which a kernel reads as some other type.
            values.fill_((_BYTES if values.dtype == torch.uint8 else _INTEGERS)[poison])

    def _enter(
        self, tensor: Tensor, storage: UntypedStorage, role: Role, name: str, place: Place | None
    ) -> None:
        block = None if self.arena is None else self.arena.block_of(storage)
        line = None
        frames: tuple[NativeFrame, ...] = ()
        if self.announce and role == "scratch":
            line = user_frame((frame.f_code.co_filename, at) for frame, at in traceback.walk_stack(None))
            frames = callers_of_torch(native_stack())
        entry = Allocation(
            role,
            name,
            tuple(tensor.shape),
            dtype_name(tensor.dtype),
            tensor.element_size(),
            storage.nbytes(),
            storage.data_ptr(),
            block.reach if block else range(0),
            place,
            line,
            frames,
        )
        self.entries.append(entry)
        if self.announce:
            self.announce(entry)

    def _position_of(self, storage: UntypedStorage) -> int | None:
        positions = (at for at, entry in enumerate(self.entries) if entry.address == storage.data_ptr())
        return max(positions, default=None)  # blocks are recycled

    def note_resizing(self, storage: UntypedStorage) -> None:
        if not storage.resizable() and (at := self._position_of(storage)) is not None:
            self.resized.add(at)

    def recognize(self, tensor: Tensor, role: Role, name: str) -> None:
        """Names the scratch tensor that turned out to be a result."""
        at = self._position_of(tensor.untyped_storage()) if is_ordinary(tensor) else None
        if at is not None and self.entries[at].role == "scratch":
            self.entries[at] = replace(self.entries[at], role=role, name=name)

    def inspect_slack(self, stage: Stage) -> None:
        """Notes the first canary that has been overwritten as `damage`."""
        for index, slack, canary, _ in [] if self.damage else self._slack:
            if changed := (slack != canary).nonzero().flatten().tolist():
                self.damage = self.entries[index], self.entries[index].nbytes + changed[0], stage
                return
