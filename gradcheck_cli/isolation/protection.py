"""Whatever we run again, an import included, cannot change the user's files.

Python's writes go to stand-ins, so the code still works. In a process of our own, the kernel also refuses
those of native code. Compilers keep their caches.
"""

from __future__ import annotations

import functools
import getpass
import hashlib
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from gradcheck_cli.isolation import landlock
from gradcheck_cli.isolation.overlay import Overlay
from gradcheck_cli.system.after_import import after_import
from gradcheck_cli.system.launching import SCRATCH_VARIABLE

_DEVICES = ("/dev/", "/proc/", "/sys/")
_CACHE_VARIABLES = (
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "CUDA_CACHE_PATH",
    "CUPY_CACHE_DIR",
    "NUMBA_CACHE_DIR",
    "GRADCHECK_DOCTOR_CACHE",
)
_CACHES_AT_HOME = (".nv", ".cupy", ".tilelang")
_CACHES_IN_CACHE = ("torch/kernels", "gradcheck-doctor", "flashinfer", "ccache")

_overlays: list[Overlay] = []
_for_good = ExitStack()  # which is never undone
_temporary_paths: list[str] = []  # what `tempfile` has made for protected code


def _inductor_cache() -> Path:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
    return Path(tempfile.gettempdir(), f"torchinductor_uid_{os.getuid()}")


def _cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def _usual_caches() -> list[Path]:
    """Returns those that a first kernel makes, and that the kernel's rules can name only if they exist."""
    named = [Path(os.environ[name]) for name in _CACHE_VARIABLES if os.environ.get(name)]
    triton = Path(os.environ.get("TRITON_HOME") or Path.home(), ".triton")
    return [_inductor_cache(), triton, _cache_home() / "torch_extensions", *named]


def cache_folders() -> tuple[str, ...]:
    """Returns how the paths in the compilers' caches begin."""
    folders = _usual_caches()
    folders += [_cache_home() / name for name in _CACHES_IN_CACHE]
    folders += [Path.home() / name for name in _CACHES_AT_HOME]
    return tuple(f"{os.path.realpath(folder)}/" for folder in folders)


def is_active() -> bool:
    """Whether this thread's writes are sent elsewhere."""
    return any(overlay.applies for overlay in _overlays)


def _free_folders(*ours: Path) -> tuple[str, ...]:
    """Returns how the paths begin that are not the user's: in these folders, in caches and of devices."""
    return (*(f"{os.path.realpath(folder)}/" for folder in ours), *cache_folders(), *_DEVICES)


def _is_users(free: tuple[str, ...], path: str) -> bool:
    return not f"{path}/".startswith((*free, *_temporary_paths)) and "__pycache__" not in path


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    for overlay in _overlays:
        if event in ("tempfile.mkstemp", "tempfile.mkdtemp") and overlay.applies:
            if Path(os.fsdecode(args[0])).parent == Path(tempfile.gettempdir()):
                _temporary_paths.append(os.path.realpath(os.fsdecode(args[0])))
        else:
            overlay.refuse_changes(event, args)


@functools.cache
def _listen() -> None:
    sys.addaudithook(_on_event)  # which cannot be removed


def _install(scratch: Path, protects: Callable[[str], bool], undo: ExitStack) -> Overlay:
    """Sends the writes of Python and of torch.save to stand-ins, until `undo` is closed."""
    tempfile.gettempdir()  # which tries to write a file, the first time
    overlay = Overlay(scratch, protects)
    overlay.install(undo)
    _listen()
    _overlays.append(overlay)
    undo.callback(_overlays.remove, overlay)

    def in_torch() -> None:
        from gradcheck_cli.torch_internals import files

        undo.callback(files.redirect_saves(overlay.for_writing))
        if undo is _for_good:
            after_import(files.EXTENSION_BUILDER, lambda: files.skip_builds(overlay.guards))

    after_import("torch", in_torch)
    return overlay


def protect_for_good(scratch: Path) -> None:
    """Protects the files from this process and all that it starts. Only `scratch` stays open to it."""
    temporary = scratch / "tmp"
    if not _overlays:
        for folder in (*_usual_caches(), temporary):
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):
            (temporary / _inductor_cache().name).symlink_to(_inductor_cache())
        free = _free_folders(scratch)
        _install(scratch, functools.partial(_is_users, free), _for_good)
        landlock.allow_writes_only_in(free)
    tempfile.tempdir = os.environ["TMPDIR"] = str(temporary)


@contextmanager
def protected(scratch: Path, also_free: Sequence[Path] = ()) -> Iterator[None]:
    """Protects the files from this thread, in the user's own process. Their other threads go on writing."""
    with ExitStack() as undo:
        if not _overlays:
            others = {thread.ident for thread in threading.enumerate() if thread.name[:6] != "Dummy-"}
            overlay = _install(
                scratch, functools.partial(_is_users, _free_folders(scratch, *also_free)), undo
            )
            overlay.spared_threads = others - {threading.get_ident()}
        yield


@contextmanager
def changing_each_file_once() -> Iterator[None]:
    """For an import that several workers make and the user has not: only the first to change a file does.

    An empty file holds nothing to lose, and may be a lock that they all need.
    """
    if SCRATCH_VARIABLE not in os.environ:  # this is no worker
        yield
        return
    scratch = Path(os.environ[SCRATCH_VARIABLE])
    is_users = functools.partial(_is_users, _free_folders(scratch))

    @functools.cache
    def is_anothers(path: str) -> bool:
        try:
            (scratch / hashlib.sha256(os.fsencode(path)).hexdigest()).touch(exist_ok=False)
        except FileExistsError:
            return True
        return False

    def protects(path: str) -> bool:
        return is_users(path) and is_anothers(path) and Path(path).is_file() and Path(path).stat().st_size > 0

    with ExitStack() as undo:
        _install(scratch, protects, undo)
        yield
