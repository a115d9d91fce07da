"""Follows a training script from inside: hooks torch, counts the steps, and stops it after the last."""

from __future__ import annotations

import multiprocessing.util
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from gradcheck_cli.ops.flatten import tensors_of
from gradcheck_cli.scan.live.backward import BackwardWatch
from gradcheck_cli.scan.live.cases import make_case
from gradcheck_cli.scan.live.checkpoints import Checkpoints
from gradcheck_cli.scan.live.ending import finish
from gradcheck_cli.scan.live.ledger import Ledger
from gradcheck_cli.scan.live.overwrites import Overwrites
from gradcheck_cli.scan.live.recording import Recorder, Target, is_torchs_own
from gradcheck_cli.scan.live.samples import Sample
from gradcheck_cli.scan.live.values import is_finite, tensors_in
from gradcheck_cli.supervision.folder import COMMAND, Folder
from gradcheck_cli.supervision.resident import Resident
from gradcheck_cli.torch_internals import graph, has_compiled, running_node
from gradcheck_cli.torch_internals.extensions import ExtensionFunction, surround_extensions

_MOST_EARLY_CASES = 3  # of one op, saved before the call in case that kills the process
_MOST_EARLY_NUMBERS = 2**24
_FIRST_AT_EXIT = 100  # a priority above multiprocessing's own finalizers

AfterImport = Callable[[str, Callable[[], object]], None]


class Watcher:
    def __init__(self, folder: Folder, steps: int, resident: Resident | None = None) -> None:
        """With no `resident`, the script is not stopped."""
        self._folder, self._steps, self._resident = folder, steps, resident
        self._undos: list[graph.Undo] = []
        self._is_over = False
        self.ledger = ledger = Ledger(steps, self._publish)
        self._overwrites = Overwrites(ledger)
        self._checkpoints = Checkpoints(ledger)
        self._recorder = Recorder(ledger, self._overwrites, self._save_early)
        self._backward = BackwardWatch(ledger, self._recorder, self._overwrites, self._checkpoints)
        self._is_published = False
        self._has_gradients = False  # a backward has run since the last step
        self._bad_loss: Tensor | None = None  # one that the script has looked at since the last backward

    def install(self, after_import: AfterImport) -> None:
        self._undos += [
            graph.NodeOrigins(self.ledger.sites.here).close,
            graph.surround_functions(self._on_function),
            graph.surround_operators(self._on_operator),
            surround_extensions(self._on_extension),
            graph.surround_backward(self._on_backward),
            graph.on_testing_number(self._on_number),
            graph.surround(Optimizer, "__init__", self._on_optimizer),
            graph.surround(torch.amp.GradScaler, "update", self._on_scaler_update),
            register_optimizer_step_post_hook(self._on_step).remove,
            graph.before_saved_hooks_are_refused(self._overwrites.stop),
            self._overwrites.stop,
        ]
        self._overwrites.start()
        os.register_at_fork(after_in_child=self._forget_parent)
        after_import(
            "torch.utils.checkpoint",
            lambda: self._undos.append(graph.watch_checkpoints(self._on_checkpoint_save)),
        )
        after_import(graph.TRACE_RULES, lambda: graph.hide_from_compiler("gradcheck_cli"))
        after_import(graph.FUNCTION_TRACER, lambda: graph.on_tracing_function(self._on_traced))

    # The journal

    def _publish(self) -> None:
        if not self._is_published:
            if not self._folder.is_held(COMMAND):
                return
            self._is_published = True
            # Unlike atexit, this also runs in a process that multiprocessing has forked.
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=_FIRST_AT_EXIT)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.ledger.journal.rank = torch.distributed.get_rank()
        self._folder.write(os.getpid(), "journal", self.ledger.journal)

    def _forget_parent(self) -> None:
        self._is_published, self.ledger.journal.backwards = False, 0

    def _save_early(self, sample: Sample) -> None:
        cases = self.ledger.journal.ops[sample.op.key].cases
        if len(cases) < _MOST_EARLY_CASES and sample.size <= _MOST_EARLY_NUMBERS:
            payload = self._folder.file(os.getpid(), f"{id(sample)}.early")
            cases.append(replace(make_case(sample, sample.signature, payload), has_returned=False))
        self._publish()

    # Calls

    @property
    def _is_watching(self) -> bool:
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return not (
            self._is_over or self.ledger.is_busy or is_capturing or self._backward.non_finite.is_found
        )

    def _on_function(self, run: Any, function: type[Function], args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not self._is_watching:
            return run(*args, **kwargs)
        with self._overwrites.lifted():
            if not is_torchs_own(function):
                return self._recorder.call(run, Target.of_function(function), args, kwargs)
            result = run(*args, **kwargs)
        with self.ledger.working("record of a call"):
            if graph.is_checkpoint(function):
                self._checkpoints.keep_outputs(tensors_of(result))
            elif (name := graph.operator_of(function)) and any(map(graph.is_traced, tensors_in(args))):
                self._hide(name)
        return result

    def _on_operator(self, run: Any, operator: Any, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not self._is_watching:
            return run(*args, **kwargs)
        return self._recorder.call(run, Target.of_operator(operator), args, kwargs)

    def _on_extension(self, run: Any, function: ExtensionFunction, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not self._is_watching:
            return run(*args, **kwargs)
        name = f"{function.module.__name__}.{function.__name__}"
        return self._recorder.call(run, Target(name, name, function, function), args, kwargs)

    def _on_checkpoint_save(self, checkpoint: Any, again: bool, tensor: Tensor) -> None:
        if self._is_watching:
            self._checkpoints.see(checkpoint, again, tensor)

    def _on_number(self, value: Any) -> None:
        if type(value) is Tensor and value.grad_fn is not None and not value.dim() and self._is_watching:
            if not self._is_published:
                self._publish()
            with self.ledger.working("look at the loss"):
                self._bad_loss = self._bad_loss if is_finite(value) else value

    def _on_traced(self, function: type[Function]) -> None:
        if not is_torchs_own(function) and torch.is_grad_enabled():
            self._hide(function.__name__)

    def _hide(self, name: str) -> None:
        self.ledger.journal.hidden += [name] * (name not in self.ledger.journal.hidden)

    # Steps

    def _on_backward(self, run: Any, outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        roots = [root for root in outputs if graph.is_plain(root)]
        is_traced = not roots and any(isinstance(root, Tensor) and graph.is_traced(root) for root in outputs)
        if self._is_over or self.ledger.is_busy or is_traced:
            return run(outputs, *args, **kwargs)
        # One inside a node, a Function's forward or a gradient penalty is part of a larger one.
        is_whole = running_node() is None and not args[2] and not self._recorder.is_in_call
        if is_whole:
            self._stop_if_due()
        journal = self.ledger.journal
        if not journal.backwards and not self._is_published:
            self._publish()
        self._has_gradients, self._bad_loss = True, None
        if self._is_watching and roots:
            journal.device = str(roots[0].device)
            returned: list[Tensor | None] = []
            with self._backward.watching(roots, returned):
                result = run(outputs, *args, **kwargs)
                returned += result or ()
        else:
            result = run(outputs, *args, **kwargs)
        journal.backwards += is_whole or not journal.backwards
        if journal.backwards == 1:
            self._publish()
        if is_whole and not journal.has_optimizer:
            self._end_step()
        if running_node() is None and not self.ledger.is_close:
            self._overwrites.stop()
        return result

    def _on_optimizer(self, original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self.ledger.journal.has_optimizer = True

    def _on_scaler_update(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """Counts a step that the scaler has skipped."""
        original(*args, **kwargs)
        self._end_step()

    def _on_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_watching:
            with self.ledger.working("look at the parameters"):
                parameters = [each for group in optimizer.param_groups for each in group["params"]]
                self._backward.non_finite.after_update(parameters)
        self._end_step()

    def _end_step(self) -> None:
        """Counts a step, once for all the optimizers that one backward serves."""
        if not self._has_gradients or self._is_over:
            return
        self._has_gradients = False
        with self.ledger.working("count of the steps"):
            self._backward.non_finite.end_step()
            self._recorder.end_step()
            if self._is_published:
                self._folder.append(os.getpid(), "steps", "")
            if self._resident:
                self._resident.pass_safe_point()
            self.ledger.step += 1
            if not self.ledger.is_close:
                self._overwrites.stop()
            # The script first finishes the step, with its logging. A hook would have a model compiled again.
            if self.ledger.step == self._steps + 1 and not has_compiled():
                self._undos.append(register_module_forward_pre_hook(self._on_late_forward).remove)

    # The end

    def _on_late_forward(self, *_: Any) -> None:
        # A forward may be part of a write, as when predictions or an exported model go to an open file.
        if not (self._resident and self._resident.is_writing):
            self._stop_if_due()

    def _stop_if_due(self) -> None:
        if not self._resident or self._is_over or running_node():
            return
        if self._resident.is_stopping:
            self._resident.pass_safe_point()
            self._resident.stay_stopped()
        if self.ledger.step > self._steps and self._is_published:
            self.ledger.journal.stopped = True
            self._publish()
            self._resident.pass_safe_point()
            self._resident.end_files()
            self.finish()
            self._resident.stay_stopped()

    def _at_exit(self) -> None:
        if not self._is_over:
            self.finish()

    def finish(self) -> None:
        """Takes the hooks off torch, and has the recorded calls examined."""
        self._is_over = True
        with self.ledger.working("look at the loss"):
            if self._bad_loss is not None:  # the script tested its loss, and gave up before the backward
                self._backward.non_finite.check_roots([self._bad_loss])
            self._backward.non_finite.check_update()
        with self.ledger.working("end of the watch"):
            for undo in reversed(self._undos):
                undo()
            if (journal := self.ledger.journal).device.startswith("cuda"):
                journal.gpu = torch.cuda.get_device_name(journal.device)
                journal.gpu_bytes = torch.cuda.max_memory_reserved(journal.device)
        finish(self.ledger, self._recorder.ops, self._folder, os.getpid())
