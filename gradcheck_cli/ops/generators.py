"""Seeds, saves and pins the random number generators that an op may use."""

from __future__ import annotations

import ctypes
import functools
import gc
import os
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch

from gradcheck_cli.torch_internals import intercepting_operators, run_operator

_libc = ctypes.CDLL(None)


def seed_generators(seed: int, *, idle_gpus: bool = False) -> None:
    """Seeds the global generators. With `idle_gpus`, also those of GPUs that start later, which is slower."""
    torch.default_generator.manual_seed(seed)
    if idle_gpus or torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    _libc.srand(seed % 2**31)


@contextmanager
def entropy_reads() -> Iterator[Callable[[], bool]]:
    """Yields a test of whether Python code has asked the system for random bytes, which no seed can pin."""
    spy = mock.Mock(wraps=os.urandom)
    with mock.patch.object(os, "urandom", spy), mock.patch.object(random, "_urandom", spy):
        yield lambda: spy.called


def python_and_numpy_generators() -> Iterator[Any]:
    """Yields every random.Random and numpy BitGenerator in the process."""
    for found in gc.get_objects():
        if type(found) is random.Random or issubclass(type(found), np.random.BitGenerator):
            yield found


class Pins:
    """Reseeds the global generators, and the private ones that exist once `call` has run."""

    def __init__(self, call: Callable[[], object], seed: int) -> None:
        self._seed = seed
        self._resets: list[Callable[[], object]] = []
        # torch's generators are invisible to the garbage collector, but they show up as arguments.
        with intercepting_operators(self._note_generators):
            call()
        for found in python_and_numpy_generators():
            if isinstance(found, random.Random):
                self._resets.append(functools.partial(found.seed, seed))
            else:
                self._resets.append(functools.partial(setattr, found, "state", type(found)(seed).state))

    def _note_generators(self, func: Any, args: Any, kwargs: Any) -> Any:
        passed = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)]
        self._resets += [functools.partial(generator.manual_seed, self._seed) for generator in passed]
        return run_operator(func, args, kwargs)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Reseeds them all, so that a call inside draws the same numbers each time."""
        for reset in self._resets:
            reset()
        seed_generators(self._seed)
        unpinned = np.random.default_rng
        with mock.patch.object(
            np.random, "default_rng", lambda seed=None: unpinned(self._seed if seed is None else seed)
        ):
            yield


class DrawsInIndexOrder:
    """Gives each element the same random number in every layout. Torch draws them in memory order."""

    def __init__(self) -> None:
        self.has_reordered = False

    def held(self) -> Any:
        return intercepting_operators(self._run)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        laid = args[0] if args else None
        draws = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        is_strided = isinstance(laid, torch.Tensor) and laid.layout == torch.strided
        if laid is None or not (draws and is_strided) or laid.is_contiguous():
            return run_operator(func, args, kwargs)
        self.has_reordered = True
        dense = laid.contiguous()

        def laid_again(result: Any) -> Any:
            if result is dense:
                return laid.copy_(dense)
            if isinstance(result, torch.Tensor) and result.shape == laid.shape:
                return torch.empty_like(laid, dtype=result.dtype, device=result.device).copy_(result)
            return result

        drawn = run_operator(func, (dense, *args[1:]), kwargs)
        return tuple(map(laid_again, drawn)) if isinstance(drawn, tuple) else laid_again(drawn)


def torch_states() -> list[torch.Tensor]:
    """Returns the states of torch's default generators: the CPU's, and then each started GPU's."""
    # Not get_rng_state_all, which under MIG may count cards that CUDA cannot open.
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [generator.get_state() for generator in (torch.default_generator, *gpus)]


def restore_torch_states(states: Iterable[torch.Tensor]) -> None:
    generators = (torch.default_generator, *torch.cuda.default_generators)
    for generator, state in zip(generators, states, strict=False):
        generator.set_state(state)


def generator_states(device: torch.device) -> dict[str, object]:
    """Returns each global generator's state by name, for telling which of them a call drew from."""
    states: dict[str, object] = {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "numpy": pickle.dumps(np.random.get_state()),
        "random": random.getstate(),
    }
    if device.type == "cuda":
        states["torch"] = states["torch"], torch.cuda.get_rng_state(device).numpy().tobytes()
    return states


def save_generators() -> bytes:
    """Returns the state of the global generators of torch, numpy and Python."""
    of_torch = [state.numpy() for state in torch_states()]
    return pickle.dumps((of_torch, np.random.get_state(), random.getstate()))


def restore_generators(saved: bytes) -> None:
    of_torch, of_numpy, of_python = pickle.loads(saved)
    host, *gpus = map(torch.from_numpy, of_torch)
    torch.set_rng_state(host)
    torch.cuda.set_rng_state_all(gpus)
    np.random.set_state(of_numpy)
    random.setstate(of_python)
