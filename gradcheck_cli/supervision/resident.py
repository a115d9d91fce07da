"""Our part in each Python process of the user's script. It follows what the script writes, and stops it.

A stop never unwinds the script, since a `finally` or an exit handler may save a half-trained model over a
good one. The main thread is parked where it stands, and its files are ended for it.
"""

from __future__ import annotations

import _thread
import atexit
import ctypes
import gc
import io
import math
import os
import pkgutil
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from gradcheck_cli.isolation import protection
from gradcheck_cli.isolation.overlay import WRITING
from gradcheck_cli.supervision import closing, writes
from gradcheck_cli.supervision.folder import COMMAND, Folder
from gradcheck_cli.supervision.program import Task, is_janitor
from gradcheck_cli.system.after_import import after_import
from gradcheck_cli.system.launching import OUR_FORKING_THREAD
from gradcheck_cli.system.processes import descendants, is_working

_KNOCK = signal.SIGURG  # which does nothing by default, and which scripts have no use for
_WAITING_MODULES = (
    "threading",
    "queue",
    "selectors",
    "concurrent.futures.thread",
    "multiprocessing.connection",
)
_TEMPORARY_EVENTS = ("tempfile.mkdtemp", "tempfile.mkstemp")
_SECONDS_FOR_TEXT = 2.0  # a text file that the main thread keeps open for longer is a log


class Resident:
    def __init__(self, folder: Folder, keeper: str, task: Task) -> None:
        self.folder, self.task, self._keeper = folder, task, keeper
        self._ours = task.ignored_files
        self._is_fork = False
        self._begin()

    def _begin(self) -> None:
        self._process = os.getpid()
        self._opened: dict[str, int] = {}  # each file that was opened for writing, with the thread that did
        self._listed: set[str] = set()
        self._parked: set[int] = set()
        self._exempt: set[int] = set()  # threads at our own work
        self._is_closed = False  # to new writes
        self._stopped_at = math.inf
        self._ending, self._has_ended = threading.Lock(), False
        self.folder.hold(self._process)
        # Not a `threading.Thread`, which the script could count or join.
        _thread.start_new_thread(self._await_stop, ())

    def install(self) -> None:
        sys.addaudithook(self._on_event)
        signal.signal(_KNOCK, lambda *_: self._park_unless_writing())
        os.register_at_fork(after_in_child=self._on_fork)
        atexit.register(self._record_error)
        after_import("torch", self._follow_torch)

    def _on_fork(self) -> None:
        if not self._process or threading.current_thread().name == OUR_FORKING_THREAD:
            self._process = 0
            return
        gc.freeze()  # which hides the parent's files: they are not for this process to end
        self._is_fork = True
        self._begin()

    def _follow_torch(self) -> None:
        from gradcheck_cli.torch_internals.files import redirect_saves

        def note(path: str) -> str:
            self._on_write(path)
            return path

        redirect_saves(note)

    def _record_error(self) -> None:
        if (error := getattr(sys, "last_value", None)) is not None:
            self.folder.write(os.getpid(), "error", f"{type(error).__name__}: {error}")

    # What the script writes

    def _on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & WRITING and not isinstance(args[0], int):
                self._on_write(args[0])
        elif event == "os.rename":
            self._list("written", args[1])
        elif event == "os.mkdir":
            self._list("written", args[0])
        elif event in _TEMPORARY_EVENTS and Path(args[0]).parent == Path(tempfile.gettempdir()):
            self._list("temporary", args[0])

    def _on_write(self, given: Any) -> None:
        path, thread = os.path.realpath(os.fsdecode(given)), threading.get_ident()
        if thread in self._exempt or not self._is_the_scripts(path):
            return
        if self._is_closed:
            self.stay_stopped()
        self._opened[path] = thread
        self._list("written", path)

    def _list(self, kind: str, given: Any) -> None:
        """Tells the command of a file that the script wrote, once."""
        with suppress(OSError):  # the working directory is gone
            path = os.path.abspath(os.fsdecode(given))  # noqa: PTH100
            if f"{kind} {path}" not in self._listed and self._is_the_scripts(path):
                self._listed.add(f"{kind} {path}")
                self.folder.append(self._keeper, kind, path)

    def _is_the_scripts(self, path: str) -> bool:
        is_ours = path.startswith(self._ours) or "__pycache__" in path or protection.is_active()
        return bool(self._process) and not is_ours

    def _files_of(self, thread: int) -> dict[int, str]:
        """Returns the files that this thread is writing, by descriptor."""
        files = writes.files_being_written(self._process, self._ours)
        return {at: path for at, path in files.items() if self._opened.get(path) == thread}

    @property
    def is_stopping(self) -> bool:
        return self._stopped_at < math.inf

    @property
    def is_writing(self) -> bool:
        """Whether this thread is writing a file that it opened since `pass_safe_point`."""
        return bool(self._files_of(threading.get_ident()))

    def pass_safe_point(self) -> None:
        """Says that this thread is between two writes, so that whatever it holds open is a log."""
        thread = threading.get_ident()
        self._opened = {path: owner for path, owner in self._opened.copy().items() if owner != thread}

    # Stopping

    def _await_stop(self) -> None:
        """Waits in a thread of its own for the keeper's stop, and then closes the script's files."""
        self._exempt.add(threading.get_ident())
        while not self.folder.has(self._keeper, "stop") and self.folder.is_held(self._keeper):
            time.sleep(writes.POLL_SECONDS)
        self._stopped_at, self._is_closed = time.monotonic(), True
        self.end_files(knocking=True)
        closing.remove_temporary_folders()
        self.folder.mark(self._process, "stopped")
        while self.folder.is_held(self._keeper):
            time.sleep(writes.POLL_SECONDS)
        os._exit(1)

    def _main_files(self) -> list[str]:
        """Returns the files that the main thread is writing, without text files that stay open as logs."""
        files = self._files_of(threading.main_thread().ident or 0)
        if files and time.monotonic() - self._stopped_at > _SECONDS_FOR_TEXT:
            texts = (each for each in closing.open_objects() if isinstance(each, io.TextIOWrapper))
            for descriptor in files.keys() & set(map(closing.descriptor_of, texts)):
                self._opened.pop(files[descriptor], None)
        return list(files.values())

    def _park_unless_writing(self) -> None:
        """Handles the stop's signal in the main thread."""
        is_ours = threading.get_ident() in self._exempt and not self._has_ended
        if self.is_stopping and not is_ours and not self._main_files():
            self.stay_stopped()

    def _unfinished(self, waited: float, *, knocking: bool) -> Iterator[str]:
        """Yields words for each write under way, and at first for whatever may be about to begin one."""
        main, frames = threading.main_thread(), sys._current_frames()
        if knocking and main.ident not in self._parked:
            signal.pthread_kill(main.ident or 0, _KNOCK)
            yield from (f"writing {path}" for path in self._main_files())
        may_begin = waited < writes.PATIENCE and not knocking
        for thread in threading.enumerate():
            if thread.ident not in frames or thread.ident in self._parked | self._exempt or thread is main:
                continue
            yield from (f"writing {path}" for path in self._files_of(thread.ident).values())
            is_idle = frames[thread.ident].f_globals.get("__name__") in _WAITING_MODULES
            if not is_idle and (not thread.daemon or is_working(thread.native_id or 0)):
                # It may write through native code, or into a file that it was given.
                files = writes.files_being_written(self._process, self._ours).values()
                yield from (f"writing {path}" for path in files)
                if may_begin:
                    yield f"its thread {thread.name}"
        if not knocking:  # or else each child is stopped by itself
            children = descendants(self._process)
            yield from (f"writing {path}" for path in writes.written_by_children(children, self._ours))
            if may_begin and any(map(is_working, children)):
                yield "a child process"

    def end_files(self, *, knocking: bool = False) -> None:
        """Waits for the writes under way, lets no new one begin, and makes each open file whole."""
        self._exempt.add(threading.get_ident())
        with self._ending:
            if self._has_ended:
                if knocking:
                    signal.pthread_kill(threading.main_thread().ident or 0, _KNOCK)
                return
            left = writes.wait_for(lambda s: list(self._unfinished(s, knocking=knocking)), self.task.patience)
            self._is_closed = True
            for work in left:
                self.folder.append(self._keeper, "unfinished", work)
            if not self._is_fork:
                gc.unfreeze()
            closing.end_files()
            self._has_ended = True

    @contextmanager
    def owning_failures(self) -> Iterator[None]:
        """Makes an exception inside count as this tool's failure, and never reach the script."""
        try:
            yield
        except Exception:
            traceback.print_exc()
            self.folder.mark(COMMAND, "broken")
            self.stay_stopped()

    def stay_stopped(self) -> NoReturn:
        """Parks the calling thread until the process is ended, so that none of the script's code runs."""
        self._parked.add(threading.get_ident())
        while True:
            time.sleep(3600)


def _seed_generators(seed: int) -> None:
    """Seeds each generator as it comes to be, so that the script's own seeds have the last word."""
    random.seed(seed)
    ctypes.CDLL(None).srand(seed % 2**31)
    after_import("numpy.random", lambda: sys.modules["numpy.random"].seed(seed % 2**32))
    after_import("torch", lambda: sys.modules["torch"].manual_seed(seed))


def start(task_file: str) -> None:
    """Sets up this process before its first line. It imports no torch, so the script's variables count."""
    folder, keeper = Folder(Path(task_file).parent), Path(task_file).stem
    if (task := folder.read(keeper, "task")) is None or is_janitor(" ".join(sys.orig_argv)):
        return
    resident = Resident(folder, keeper, task)
    resident.install()
    if task.is_repeat:
        protection.protect_for_good(folder.path)
    is_the_script = os.getppid() == folder.read(keeper, "process")
    if is_the_script and task.seed is not None:
        _seed_generators(task.seed)

    def observe() -> None:
        state = random.getstate()  # our imports may draw from it
        with resident.owning_failures():
            pkgutil.resolve_name(task.observer)(resident)
        random.setstate(state)

    if is_the_script or task.observes_children:
        after_import("torch", observe)
