"""Tells the parameters that ranks share from their own, and gives all ranks one view of each gradient."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcheck_cli.scan.live.values import checksum
from gradcheck_cli.scan.step.agreement import Fit
from gradcheck_cli.scan.step.peers import Peers
from gradcheck_cli.scan.step.records import StepRecord, Trained
from gradcheck_cli.torch_internals import distributed


@dataclass(frozen=True)
class _Card:
    """What a rank tells the others of one parameter."""

    name: str
    shape: tuple[int, ...]
    gradient: int | None  # a checksum, or None for zeros
    norms: tuple[float, ...]  # at each backward, or none for a sharded one
    value: int | None


def dense(trained: Trained, gradient: Tensor | None) -> Tensor:
    like = trained.parameter
    return torch.zeros(like.shape, dtype=like.dtype) if gradient is None else distributed.whole(gradient)


class Replicas:
    """Ranks share a parameter if their optimizers get the same gradient for it."""

    def __init__(self, record: StepRecord, peers: Peers) -> None:
        self._peers, self._trained = peers, record.trained
        self.ranks = {each: [peers.rank] for each in record.trained}
        self.unsynced: list[Trained] = []  # equal in this step, with other gradients, and never equal again
        self.apart: list[Trained] = []  # with the same gradient, and other values
        self._applied: dict[Trained, Tensor] = {}
        self.are_alike = True  # the ranks have the same names and shapes
        if peers.count > 1:
            self._compare()

    def _compare(self) -> None:
        self._applied = {each: dense(each, each.applied) for each in self._trained}
        cards = self._peers.each([self._card(each) for each in self._trained])
        self.are_alike = len({tuple((card.name, card.shape) for card in own) for own in cards}) == 1
        is_any_synced = is_any_own = False
        for trained, theirs in (
            zip(self._trained, zip(*cards, strict=False), strict=False) if self.are_alike else ()
        ):
            mine = theirs[self._peers.rank]
            self.ranks[trained] = [at for at, card in enumerate(theirs) if card.gradient == mine.gradient]
            values = {card.value for card in theirs} - {None}
            gradients = {card.gradient for card in theirs}
            is_any_synced |= len(gradients) == 1 and None not in gradients
            is_any_own |= len(gradients) > 1 and len(values) > 1
            if len(gradients) == 1 and None not in gradients and len(values) > 1:
                self.apart.append(trained)
            elif len(gradients) > 1 and len(values) == 1 and not _meet_again(theirs):
                self.unsynced.append(trained)
        if is_any_own and not is_any_synced:  # each rank has a model of its own, with biases of zero
            self.unsynced = []

    def _card(self, trained: Trained) -> _Card:
        applied, is_sharded = self._applied[trained], distributed.is_sharded(trained.parameter)
        saved = trained.values[0].saved if trained.values and not is_sharded else None
        return _Card(
            trained.name,
            tuple(applied.shape),
            checksum(applied) if bool(applied.any()) else None,
            tuple(trained.norms),
            None if saved is None else checksum(saved),
        )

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


def _meet_again(cards: tuple[_Card, ...]) -> bool:
    """Whether the script makes the ranks' values equal after an update, or never lets them part."""
    history = list(zip(*(card.norms for card in cards), strict=False))
    later = [norms for norms in history if norms != history[0]]
    return not later or any(len(set(norms)) == 1 for norms in later)
