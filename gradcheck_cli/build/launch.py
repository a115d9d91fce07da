"""Packs the one argument of a kernel's launch, on the host and on a GPU alike."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence

_BUFFERS = 12  # as in `Launch` of kernels/launch.cuh
_HEAD = struct.Struct(f"q{_BUFFERS}Q")
_NULLS = (0,) * _BUFFERS

# Takes the number of threads, the buffers' addresses and the packed shape. Raises if the launch fails.
Launcher = Callable[[int, Sequence[int], bytes], None]


def pack_shape(fields: Sequence[int | float]) -> bytes:
    """A `Shape` struct, whose fields are all `Index` or `double`."""
    return struct.pack("".join("d" if isinstance(field, float) else "q" for field in fields), *fields)


def pack_launch(threads: int, addresses: Sequence[int], shape: bytes) -> bytes:
    return _HEAD.pack(threads, *addresses, *_NULLS[len(addresses) :]) + shape
