"""Lets ranks replay a step together, and tells the parameters that they share from their own."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gradcheck_cli.isolation.messages import spoils_process
from gradcheck_cli.scan.live.values import checksum
from gradcheck_cli.scan.step.agreement import Fit
from gradcheck_cli.scan.step.records import NoReplay, Trained
from gradcheck_cli.torch_internals import distributed

_SECONDS_TO_ARRIVE = 30.0
_LONGEST_ERROR = 200
_KEY = "gradcheck-doctor/arrived"

Item = TypeVar("Item")


class Peers:
    """The ranks that replay a step together. Every method must be called by all of them."""

    def __init__(self, *, alone: bool = False) -> None:
        self.count = dist.get_world_size() if distributed.is_distributed() and not alone else 1
        self.rank = dist.get_rank() if self.count > 1 else 0

    def have_arrived(self) -> bool:
        """Waits for them all without a collective, which one that is still in the script would take amiss."""
        if self.count == 1:
            return True
        store, deadline = distributed.shared_store(), time.monotonic() + _SECONDS_TO_ARRIVE
        store.add(_KEY, 1)
        while store.add(_KEY, 0) < self.count and time.monotonic() < deadline:
            time.sleep(0.02)
        verdict = "yes" if store.add(_KEY, 0) >= self.count else "no"
        return bool(store.compare_set(f"{_KEY}/verdict", "", verdict) == b"yes")

    def each(self, item: Item) -> list[Item]:
        if self.count == 1:
            return [item]
        items: list[Any] = [None] * self.count
        dist.all_gather_object(items, item)
        return items

    def first(self, item: Item | None) -> Item | None:
        """Returns that of the first rank that has one."""
        return next(filter(None, self.each(item)), None)

    def any(self, holds: object) -> bool:
        return any(self.each(bool(holds)))

    def total(self, number: float) -> float:
        return sum(self.each(number))

    def together(self, work: Callable[[], Item]) -> Item:
        """Returns the result, or raises NoReplay on every rank if any of them fails."""
        failure = None
        try:
            result = work()
        except NoReplay as error:
            failure = str(error)
        except Exception as error:
            is_too_large = isinstance(error, torch.cuda.OutOfMemoryError)
            if spoils_process(type(error).__name__, str(error)) and not is_too_large:
                raise
            failure = f"its replay raised {type(error).__name__}: {error}".splitlines()[0][:_LONGEST_ERROR]
        if failure := self.first(failure):
            raise NoReplay(failure)
        return result

    def mean(self, tensor: Tensor, ranks: list[int], device: torch.device) -> Tensor:
        """Returns the mean of these ranks' tensors, which have one shape on all."""
        own = tensor.to(device, torch.promote_types(tensor.dtype, torch.float32)).contiguous()
        tensors = [torch.empty_like(own) for _ in range(self.count)]
        dist.all_gather(tensors, own)
        return (sum((tensors[rank] for rank in ranks[1:]), tensors[ranks[0]]) / len(ranks)).cpu()


@dataclass(frozen=True)
class _Digest:
    """What a rank tells the others of one parameter."""

    name: str
    shape: tuple[int, ...]
    gradient: int | None  # a checksum, or None for zeros
    norms: tuple[float, ...]  # at each backward
    value: int | None  # a checksum, or None for a sharded one

    @classmethod
    def of(cls, trained: Trained, applied: Tensor) -> _Digest:
        numbers = None if distributed.is_sharded(trained.parameter) else trained.numbers
        gradient = checksum(applied) if bool(applied.any()) else None
        value = None if numbers is None else checksum(numbers)
        return cls(trained.name, tuple(applied.shape), gradient, tuple(trained.norms), value)


def dense(trained: Trained, gradient: Tensor | None) -> Tensor:
    """Returns a gradient as one ordinary tensor, with zeros for None."""
    like = trained.parameter
    return torch.zeros(like.shape, dtype=like.dtype) if gradient is None else distributed.whole(gradient)


class Replicas:
    """Ranks share a parameter if their optimizers get the same gradient for it."""

    def __init__(self, trained: list[Trained], peers: Peers) -> None:
        self._peers, self._trained = peers, trained
        self.ranks = {each: [peers.rank] for each in trained}
        self.unsynced: list[Trained] = []  # equal in this step, with other gradients, and never equal again
        self.apart: list[Trained] = []  # with the same gradient, and other values
        self._applied = {each: dense(each, each.applied) for each in trained if peers.count > 1}
        digests = peers.each([_Digest.of(each, applied) for each, applied in self._applied.items()])
        self.are_alike = len({tuple((digest.name, digest.shape) for digest in own) for own in digests}) == 1
        if self.are_alike:
            self._compare(dict(zip(self._applied, zip(*digests, strict=True), strict=True)))

    def _compare(self, digests: Mapping[Trained, tuple[_Digest, ...]]) -> None:
        is_any_synced = is_any_own = False
        for trained, theirs in digests.items():
            mine = theirs[self._peers.rank]
            self.ranks[trained] = [at for at, digest in enumerate(theirs) if digest.gradient == mine.gradient]
            values = {digest.value for digest in theirs} - {None}
            is_shared = len(self.ranks[trained]) == len(theirs)
            is_synced = is_shared and mine.gradient is not None
            is_any_synced |= is_synced
            is_any_own |= not is_shared and len(values) > 1
            if is_synced and len(values) > 1:
                self.apart.append(trained)
            elif not is_shared and len(values) == 1 and not _meet_again(theirs):
                self.unsynced.append(trained)
        if is_any_own and not is_any_synced:  # each rank has a model of its own, with biases of zero
            self.unsynced = []

    def averaged(self, gradients: Mapping[Trained, Tensor | None]) -> dict[Trained, Tensor]:
        """Returns each parameter's mean over the ranks that share it."""
        own = {each: dense(each, gradients.get(each)) for each in self._trained}
        if self._peers.count == 1 or not self.are_alike:
            return own
        return {each: self._peers.mean(own[each], self.ranks[each], each.parameter.device) for each in own}

    def scripts_gradients(self) -> dict[Trained, Tensor]:
        """Returns the backward's gradients. Where the script summed them over the ranks, so do these."""
        gradients = self.averaged({each: each.gradient for each in self._trained})
        fits = {each: Fit.of(applied, gradients[each]) for each, applied in self._applied.items()}
        factors = [fit.factor for each, fit in fits.items() if bool(gradients[each].any())]
        clipping = min(statistics.median_low(factors), 1.0) if factors else 1.0
        for each, fit in fits.items():
            shared = len(self.ranks[each])
            if shared > 1 and (fit.is_about(shared) or (clipping > 0 and fit.is_about(shared * clipping))):
                gradients[each] = gradients[each] * shared
        return gradients


def _meet_again(digests: tuple[_Digest, ...]) -> bool:
    """Whether the script makes the ranks' values equal after an update, or never lets them part."""
    history = list(zip(*(digest.norms for digest in digests), strict=False))
    later = [norms for norms in history if norms != history[0]]
    return not later or any(len(set(norms)) == 1 for norms in later)
