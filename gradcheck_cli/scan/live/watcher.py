"""Follows a training script from inside: hooks torch, counts the steps, and stops it after the last."""

from __future__ import annotations

import atexit
import functools
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradcheck_cli.ops.flatten import tensors_of
from gradcheck_cli.ops.generators import restore_generators, save_generators
from gradcheck_cli.scan.journal import ScanSettings
from gradcheck_cli.scan.live.backward import BackwardWatch
from gradcheck_cli.scan.live.cases import make_case
from gradcheck_cli.scan.live.checkpoints import Checkpoints
from gradcheck_cli.scan.live.context import ScanContext
from gradcheck_cli.scan.live.ending import OpsAlone, undisturbed
from gradcheck_cli.scan.live.non_finite import NonFiniteWatch
from gradcheck_cli.scan.live.overwrites import Overwrites
from gradcheck_cli.scan.live.recording import OpRecorder
from gradcheck_cli.scan.live.repeats import StepRepeats
from gradcheck_cli.scan.live.samples import Sample
from gradcheck_cli.scan.step.examining import examine_steps
from gradcheck_cli.scan.step.following import StepRecorder
from gradcheck_cli.scan.step.tape import on_transform
from gradcheck_cli.supervision.folder import COMMAND, Folder
from gradcheck_cli.supervision.resident import Resident
from gradcheck_cli.system.after_import import after_import
from gradcheck_cli.tape import hooks
from gradcheck_cli.tape.entries import tensors_in
from gradcheck_cli.torch_internals import distributed, graph, has_compiled, running_node
from gradcheck_cli.torch_internals.calls import is_transforming
from gradcheck_cli.torch_internals.custom_ops import CustomOp, surround_custom_ops
from gradcheck_cli.torch_internals.saved_tensors import can_see_saved_hooks, watch_checkpoints

_MOST_EARLY_CASES = 3  # of one op, saved before the call in case that kills the process
_MOST_EARLY_NUMBERS = 2**24
_FIRST_AT_EXIT = 100  # a priority above multiprocessing's own finalizers


class Watcher:
    def __init__(self, folder: Folder, settings: ScanSettings, resident: Resident | None = None) -> None:
        """With no `resident`, the script is not stopped."""
        self._folder, self._resident = folder, resident
        self._undos: list[graph.Undo] = []
        self.scan = scan = ScanContext(settings, self._publish)
        overwrites = Overwrites(scan)
        self._saved_hooks = overwrites.hooks
        self._checkpoints, self._non_finite = Checkpoints(scan), NonFiniteWatch(scan)
        self._recorder = OpRecorder(scan, overwrites, self._save_early)
        self._backward = BackwardWatch(
            scan, self._recorder, overwrites, self._checkpoints, self._non_finite, StepRepeats(scan)
        )
        self._steps = StepRecorder(scan)
        self._is_published = self._is_in_func_grad = self._has_replayed = False
        self._updating = 0  # optimizers whose step is running, as one may wrap another
        self._updates_in_backward = self._has_called_backward = False
        self._has_gradients = False  # a backward has run since the last step

    def install(self) -> None:
        hooks.install()  # first, since they stay for good
        self._undos += [
            graph.keep_origins(self.scan.sites.here),
            surround_custom_ops(self._on_custom_op),
            graph.surround_backward(self._on_backward),
            graph.on_testing_number(self._on_number),
            graph.surround(Optimizer, "__init__", self._on_optimizer),
            graph.surround(torch.amp.GradScaler, "update", self._on_scaler_update),
            graph.surround_func_grad(self._on_func_grad),
            graph.surround_vmap(on_transform),
            distributed.watch_groups(self._before_ranks_part),
            register_optimizer_step_pre_hook(self._before_step).remove,
            register_optimizer_step_post_hook(self._on_step).remove,
            self._saved_hooks.install(),
        ]
        if not can_see_saved_hooks():
            self.scan.journal.note(
                "Tensors that torch's own ops save were not watched: that needs torch 2.8."
            )
        self._steps.tape.start()
        os.register_at_fork(after_in_child=self._forget_parent)
        if self._resident:
            # Exit handlers run last to first. So this follows the script's own, and comes before the
            # finalizers that unregister its custom ops.
            weakref.finalize(self, int)
            atexit.register(self._at_exit)
        after_import(
            "torch.utils.checkpoint", lambda: self._undos.append(watch_checkpoints(self._checkpoints.see))
        )

    # The journal

    def _publish(self) -> None:
        if not self._is_published:
            if not self._folder.is_held(COMMAND):
                return
            self._is_published = True
            # Unlike atexit, this also runs in a process that multiprocessing has forked.
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=_FIRST_AT_EXIT)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.scan.journal.rank = torch.distributed.get_rank()
        self._folder.write(os.getpid(), "journal", self.scan.journal)

    def _forget_parent(self) -> None:
        self._is_published, self.scan.journal.backwards = False, 0

    def _save_early(self, sample: Sample) -> None:
        cases = sample.op.seen.cases
        if len(cases) < _MOST_EARLY_CASES and sample.size <= _MOST_EARLY_NUMBERS:
            payload = self._folder.file(os.getpid(), f"{id(sample)}.early")
            cases.append(replace(make_case(sample, payload), has_returned=False))
        self._publish()

    # Calls

    def _on_custom_op(self, run: Any, op: CustomOp, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not self.scan.is_watching:
            return run(*args, **kwargs)
        if op.function is None:
            return self._recorder.call(run, op, args, kwargs)
        with self._saved_hooks.lifted():
            if not graph.is_torchs_own(op.function):
                return self._recorder.call(run, op, args, kwargs)
            result = run(*args, **kwargs)
        if graph.is_checkpoint(op.function):
            with self.scan.working("record of a call"):
                self._checkpoints.keep_outputs(tensors_of(result))
        return result

    def _on_number(self, value: Any) -> None:
        if type(value) is Tensor and value.grad_fn is not None and not value.dim() and self.scan.is_watching:
            if not self._is_published:
                self._publish()
            with self.scan.working("look at the loss"):
                self._non_finite.saw_tested(value)

    # Steps

    def _on_backward(self, run: Any, outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        tensors = [root for root in outputs if isinstance(root, Tensor)]
        is_ours = self.scan.is_busy or self.scan.is_replaying
        if is_ours or self.scan.is_over or any(map(graph.is_traced, tensors)):
            return run(outputs, *args, **kwargs)
        cotangents, _, creates_graph, inputs = args[:4]
        adds = bool(kwargs.get("accumulate_grad"))
        # One inside a node, a Function's forward, a transform or a gradient penalty is part of a larger one.
        is_inner = running_node() is not None or self._recorder.running or self._is_in_func_grad
        is_whole = not is_inner and (adds or not creates_graph)
        made = None
        if is_whole:
            self._has_called_backward = True
            self._begin_backward()
            with self.scan.working("record of the step"):
                is_plain = not any(map(graph.is_transformed, tensors))
                made = self._steps.before_backward(tensors, cotangents, adds=adds) if is_plain else None
        engine = functools.partial(run, outputs, *args, **kwargs)
        roots = list(filter(graph.is_plain, tensors))
        if roots and self.scan.is_watching and not graph.is_compiling_backward():
            self.scan.journal.device = str(roots[0].device)
            result = self._backward.run(engine, roots)
        else:
            result = engine()
        if made:
            with self.scan.working("record of the step"):
                self._steps.after_backward(made, inputs, None if adds else result)
        if is_whole:
            self._end_backward()
        elif not self.scan.journal.backwards and not is_inner:
            self._has_gradients, self.scan.journal.backwards = True, 1
            self._publish()
        return result

    def _begin_backward(self) -> None:
        self._stop_if_due()
        if not self._is_published:
            self._publish()
        self._has_gradients = True

    def _end_backward(self) -> None:
        journal = self.scan.journal
        journal.backwards += 1
        self._non_finite.begin_forward()
        if journal.backwards == 1:
            self._publish()
        if not journal.has_optimizer or self._updates_in_backward:
            with self.scan.working("record of the step"):
                self._steps.update(None)
            self._end_step(may_stop_tape=False)
        if not self.scan.is_watching_closely:
            self._saved_hooks.stop()

    def _on_func_grad(
        self, run: Any, function: Any, argnums: Any, has_aux: bool, args: Any, kwargs: Any
    ) -> Any:
        """Takes it for a whole backward, unless it is part of a forward or of another transform."""
        __tracebackhide__ = True
        # A script that calls backward as well takes this gradient as a part of its forward.
        is_part = is_transforming() or running_node() or self._has_called_backward
        if is_part or not self.scan.is_watching or self._is_in_func_grad:
            return on_transform(run, function, argnums, has_aux, args, kwargs)
        if any(tensor.grad_fn for tensor in tensors_in((args, kwargs))) and self.scan.journal.has_optimizer:
            return on_transform(run, function, argnums, has_aux, args, kwargs)
        self._begin_backward()
        note = None
        with self.scan.working("record of the step"):
            note = self._steps.around_func_grad(argnums, has_aux, function, args, kwargs)
        self._is_in_func_grad = True
        try:
            results = run(function, argnums, has_aux, args, kwargs)
        finally:
            self._is_in_func_grad = False
        if note:
            with self.scan.working("record of the step"):
                note(*results)
        self._end_backward()
        return results

    def _on_optimizer(self, original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self.scan.journal.has_optimizer = True
        self._steps.add_optimizer(optimizer)

    def _on_scaler_update(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
        """Counts a step that the scaler has skipped."""
        original(scaler, *args, **kwargs)
        if self._has_gradients and self.scan.is_watching:
            self._non_finite.after_scaling(scaler.get_scale())
        self._end_step()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if running_node() is not None:
            self._updates_in_backward = True
            with self.scan.working("record of the step"):
                self._steps.update_in_backward(optimizer)
            return
        self._updating += 1
        if self.scan.is_watching and self._updating == 1 and not torch.compiler.is_compiling():
            has_closure = any(map(callable, (*args[1:], *kwargs.values())))
            with self.scan.working("record of the step"):
                self._steps.before_update(optimizer, has_closure=has_closure)

    def _on_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._updating = max(0, self._updating - 1)
        if self._updating or running_node() is not None:
            return
        if self.scan.is_watching:
            with self.scan.working("look at the parameters"):
                parameters = [each for group in optimizer.param_groups for each in group["params"]]
                self._non_finite.after_update(parameters)
                self._steps.update(optimizer)
        self._end_step(may_stop_tape=not self._steps.tape.region)

    def _end_step(self, *, may_stop_tape: bool = True) -> None:
        """Counts a step, once for all the optimizers that one backward serves."""
        if not self._has_gradients or self.scan.is_over:
            return
        self._has_gradients = False
        with self.scan.working("count of the steps"):
            self._non_finite.end_step()
            self._recorder.end_step()
            if self._is_published:
                self._folder.append(os.getpid(), "steps", "")
            if self._resident:
                self._resident.pass_safe_point()
            self.scan.step += 1
            self._steps.end_step(may_stop=may_stop_tape)
            if not self.scan.is_watching_closely:
                self._saved_hooks.stop()
            # The script first finishes the step, with its logging. A hook would have a model compiled again.
            if self.scan.step == self.scan.last_step + 1 and not has_compiled():
                self._undos.append(register_module_forward_pre_hook(self._on_late_forward).remove)

    # The end

    def _on_late_forward(self, *_: Any) -> None:
        # A forward may be part of a write, as when predictions or an exported model go to an open file.
        # An evaluation may be one rank's alone, while the others wait for it.
        is_alone = distributed.is_distributed() and not torch.is_grad_enabled()
        # A replay there would run under their hooks.
        is_enclosed = graph.is_in_checkpoint() or is_transforming() or self._recorder.running
        if self._resident and not (is_alone or is_enclosed or self.scan.is_busy or self._resident.is_writing):
            self._stop_if_due()

    def _stop_if_due(self) -> None:
        if not self._resident or self.scan.is_over or self.scan.is_replaying or running_node():
            return
        if self._resident.is_stopping:
            self._resident.pass_safe_point()
            self._resident.stay_stopped()
        if self.scan.step > self.scan.last_step and self._is_published:
            self.scan.journal.stopped = True
            self._publish()
            self._resident.pass_safe_point()
            self._resident.end_files()
            self.finish()
            self._resident.stay_stopped()

    def _at_exit(self) -> None:
        if self._is_published and not self.scan.is_over:
            self.finish()

    def _before_ranks_part(self) -> None:
        if self.scan.is_watching and self.scan.journal.backwards and sys.exc_info()[0] is None:
            self._replay_steps()
            distributed.let_workers_finish()

    def _replay_steps(self) -> None:
        """Examines the recorded steps. The script may go on afterwards, and finds all as it left it."""
        # After an error, the ranks are out of step.
        has_failed = distributed.is_distributed() and hasattr(sys, "last_value")
        if self._has_replayed or has_failed or not self.scan.journal.backwards:
            return
        self._has_replayed, self.scan.journal.phase = True, "replaying"
        self._steps.tape.stop()
        self._saved_hooks.stop()
        generators = save_generators()
        with undisturbed(self._folder), self.scan.working("replay of the steps"):
            examine_steps(self.scan, self._steps, lambda: self._folder.append(os.getpid(), "replays", ""))
        restore_generators(generators)
        self._steps.records.clear()
        self.scan.journal.phase = "training"
        self._publish()

    def finish(self) -> None:
        """Has the steps and the recorded calls examined, and takes the hooks off torch."""
        with self.scan.working("look at the loss"):
            self._non_finite.end()
        if (journal := self.scan.journal).device.startswith("cuda"):
            journal.gpu = torch.cuda.get_device_name(journal.device)
            journal.gpu_bytes = torch.cuda.max_memory_reserved(journal.device)
        self._steps.tape.stop()
        self._saved_hooks.stop()
        alone = OpsAlone(self.scan, self._recorder.ops, self._folder)
        alone.before_replay()
        self._replay_steps()
        self.scan.is_over = True
        with self.scan.working("end of the watch"):
            for undo in reversed(self._undos):
                undo()
        alone.after_replay()


def start(resident: Resident) -> None:
    """Starts the watcher in one of the script's processes, once that has imported torch."""
    if (settings := resident.folder.read(COMMAND, "settings")) is not None:
        Watcher(resident.folder, settings, resident).install()
