"""Every verdict and cause with its meaning and remedy, written once for run, explain and the docs."""

from __future__ import annotations

from dataclasses import dataclass

from gradcheck_cli.results.model import Verdict, label


@dataclass(frozen=True)
class CatalogEntry:
    verdict: Verdict
    cause: str | None
    defect: bool | None
    headline: str
    meaning: str
    evidence: str
    remedy: str

    @property
    def label(self) -> str:
        return label(self)


# In order of precedence: an op's verdict is that of its first finding in this order.
ENTRIES: tuple[CatalogEntry, ...] = (
    CatalogEntry(
        "memory", "out-of-bounds", True, "the op reads or writes outside a tensor",
        "The op touches bytes before or after a tensor's storage. Whether that crashes depends on what "
        "happens to lie there.",
        "A fault, or changed bytes, when each tensor is placed next to unmapped memory.",
        "Check the kernel's bounds test, its thread count, the sizes of its buffers and the strides "
        "that it assumes.",
    ),
    CatalogEntry(
        "memory", "uninitialized", True, "the result depends on unwritten memory",
        "An output is left partly unwritten, or the op adds into a buffer from torch.empty.",
        "The result changes when new allocations are filled with other values.",
        "Allocate accumulators with torch.zeros, and write every element of every output.",
    ),
    CatalogEntry(
        "memory", "misaligned", True, "the op makes a misaligned access",
        "A vector load or store uses an address that is no multiple of its width.",
        "An alignment fault on tensors where torch itself placed them.",
        "Take the vector path only where the pointer and the row length are both multiples of its width.",
    ),
    CatalogEntry(
        "memory", "grid", True, "a kernel's grid outgrows its limits",
        "A grid's y or z grows with the input past 65,535 blocks, so the launch fails or leaves memory "
        "unwritten.",
        "The op is right on repeated inputs up to one length of an axis, and fails past it.",
        "Put the axis that grows on the grid's x, which may have 2^31 - 1 blocks, or loop over it inside "
        "the kernel. Check each launch for errors.",
    ),
    CatalogEntry(
        "memory", "crash", True, "the op kills the process",
        "The op raises a fatal signal: a null or wild pointer, a corrupted heap or an abort.",
        "The process died of the signal inside the op.",
        "Look for a null pointer where a gradient is not needed, and for indices that nothing checks.",
    ),
    CatalogEntry(
        "nondeterminism", "race", True, "updates are lost between threads",
        "Threads write one place without synchronising, so some updates are lost.",
        "Repeats on the same inputs differ by far more than rounding, with the same random seed.",
        "Where two threads can write one element, use an atomic add or a reduction. If none should, check "
        "the strides and offsets that give each its own. On a GPU, also check the barriers around "
        "shared memory.",
    ),
    CatalogEntry(
        "nondeterminism", "state", True, "results depend on earlier calls",
        "The op keeps something between calls: a buffer that it does not clear, a stale cache, or a "
        "global in place of ctx.",
        "Results change with the calls made before, and do so in the same way in a fresh process.",
        "Keep what the backward needs on ctx, clear reused buffers, and key each cache on all its inputs.",
    ),
    CatalogEntry(
        "wrong-output", "value", True, "the forward gives wrong values",
        "An output differs from the reference's, or from the op's own in another mode, by more than "
        "max_error and by more than rounding explains.",
        "Single entries, a common factor or the overall noise exceed what rounding could cause.",
        "Look at the forward's masks, bounds and constants, and keep its sums in float32.",
    ),
    CatalogEntry(
        "wrong-output", "non-finite", True, "the forward gives NaN or infinity",
        "An output is NaN or infinite where the reference's, or the op's own in another mode, is finite.",
        "The same inputs give a finite value there.",
        "Look for an exp without the maximum subtracted, a division by an empty count, and a square or a "
        "sum that overflows the dtype.",
    ),
    CatalogEntry(
        "wrong-output", "contract", True, "the forward gives the wrong kind of result",
        "The outputs' number or shapes are not the reference's, or the forward breaks a mode's rules.",
        "The two results, side by side.",
        "Return the same tensors, in the same order and shapes, however the op is called.",
    ),
    CatalogEntry(
        "wrong-gradient", "value", True, "backward is not the derivative of forward",
        "An entry of the Jacobian is off by more than max_error and by more than rounding explains.",
        "Along a line through the input, the backward does not add up to the change in the forward.",
        "Derive this gradient again, and compare it with the backward term by term.",
    ),
    CatalogEntry(
        "wrong-gradient", "non-finite", True, "backward gives NaN or infinity",
        "The backward is NaN or infinite where the forward and its slope are finite.",
        "Finite differences settle on a finite slope at the same entry.",
        "Look for 0 * inf, inf / inf and overflow. With torch.where, make the input of the branch not "
        "taken safe as well.",
    ),
    CatalogEntry(
        "wrong-gradient", "contract", True, "backward breaks autograd's rules",
        "The backward is not linear in grad_output, assumes a layout, changes its arguments, drops a "
        "gradient, or cannot be differentiated where that is checked.",
        "Two calls that autograd treats as equivalent give different gradients.",
        "Return one gradient for each input, in that input's shape and linear in grad_output. Leave "
        "saved tensors unchanged.",
    ),
    CatalogEntry(
        "error", "exception", None, "the op raised an exception",
        "The op, its module or its input factory raised an exception or ended the process.",
        "The exception and where it was raised.",
        "Make the op run once on these inputs, then check it again.",
    ),
    CatalogEntry(
        "error", "timeout", None, "a call did not return in time",
        "One call of the op ran past the timeout.",
        "The process was stopped inside the op.",
        "Look for an endless loop or a deadlock. If the op is only slow, shrink the inputs.",
    ),
    CatalogEntry(
        "error", "unsupported", None, "the op refuses this dtype or device",
        "The op has no implementation for any dtype that was tried, or for the device.",
        "The op's own refusal.",
        "Use a dtype and a device that the op implements.",
    ),
    CatalogEntry(
        "error", "build", None, "the op could not be compiled",
        "A kernel or extension failed to compile or load.",
        "The compiler's or loader's message.",
        "Install the missing compiler, or fix the error that it prints.",
    ),
    CatalogEntry(
        "error", "launch", None, "a kernel failed to launch",
        "CUDA refused a launch, so the kernel never ran and its outputs are meaningless.",
        "CUDA's launch error.",
        "Check the grid and block sizes, the registers and shared memory per block, and the architectures "
        "that the kernel was built for. Check for an error after every launch.",
    ),
    CatalogEntry(
        "error", "device-assert", None, "an assertion failed on the GPU",
        "A kernel rejected its input, most often an index or a class label out of range.",
        "CUDA's device-side assert.",
        "Run the same inputs on the CPU, or with CUDA_LAUNCH_BLOCKING=1, to see which check fails.",
    ),
    CatalogEntry(
        "error", "domain", None, "the forward itself is not finite",
        "The inputs lie outside the op's domain or on its edge, so there is no derivative to check.",
        "NaN or infinity in the output, or a slope that grows without bound.",
        "Use inputs from inside the op's domain, such as positive values for log and sqrt.",
    ),
    CatalogEntry(
        "error", "out-of-memory", None, "the op ran out of memory",
        "An allocation failed, or the system killed the process each time that it ran.",
        "The allocator's message, or the repeated kill.",
        "Shrink the inputs. torch's gradcheck holds whole Jacobians, of inputs times outputs entries.",
    ),
    CatalogEntry(
        "inconclusive", None, None, "the gradient was shown neither right nor wrong",
        "The gradient could be neither confirmed nor shown wrong.",
        "Finite differences too noisy to show even a large error, or a failure that nothing explains.",
        "Use fewer inputs, with values near 1, and float64 if the op has it.",
    ),
    CatalogEntry(
        "inconclusive", "reference", None, "the reference is unfit to compare with",
        "The reference fails, its gradient is not the derivative of its forward, or it is unstable on "
        "these inputs.",
        "Its own exception or NaN, its finite differences in float64, or how far rounding moves it.",
        "Write the reference in plain torch ops that take any floating dtype, with no detach and no "
        "difference of nearly equal numbers.",
    ),
    CatalogEntry(
        "precision", "convention", False, "the gradient is right, by one of torch's conventions",
        "One of torch's own operators defines its gradient on part of the space or up to a choice: a "
        "symmetric input, an eigenvector's phase, padding_idx.",
        "The gradient is confirmed once the steps keep to that convention.",
        "Check a function that keeps to it: symmetrise the matrix inside it, use what does not depend on "
        "an eigenvector's phase, and leave the padding row out.",
    ),
    CatalogEntry(
        "precision", "roundoff", False, "the gradient is right, rounding fails the test",
        "The step is so small for the dtype that rounding swamps the difference.",
        "The test's error is as large as the forward's measured noise divided by the step.",
        "Check in float64. If the op has no float64, take a larger eps and an atol above noise / eps.",
    ),
    CatalogEntry(
        "precision", "truncation", False, "the gradient is right, the step is too large",
        "The function curves within the step, so the central difference is not its slope.",
        "The backward, averaged over the step, matches the difference, and it varies smoothly.",
        "Take a smaller eps, in float64 if the op has it.",
    ),
    CatalogEntry(
        "precision", "kink", False, "the gradient is right, the test steps over a kink",
        "An input lies within eps of a bend, a tie or a jump, where no derivative exists.",
        "The slope or the value breaks inside the step, and the gradient is right away from the break.",
        "Use float64 with a small eps, or keep the inputs further than eps from the kinks. A looser atol "
        "only hides real errors.",
    ),
    CatalogEntry(
        "precision", "downcast", False, "the gradient is right, the op computes in less precision",
        "Narrower arithmetic hides inside a wider op: a cast, a float temporary, or TF32.",
        "Noise far above the dtype's rounding, or a narrower tensor seen inside the op.",
        "Keep the input's dtype throughout and turn TF32 off for the test, or use the eps and atol of the "
        "narrower type.",
    ),
    CatalogEntry(
        "precision", "approximation", False, "the gradient is within max_error, the test is stricter",
        "The backward approximates the derivative more loosely than the test allows, but within max_error.",
        "A steady error under max_error, which neither noise nor the step explains.",
        "Set rtol and atol to match the approximation, or lower max_error if it is not intended.",
    ),
    CatalogEntry(
        "precision", "sparse", False, "the gradient is right, the test is not set up for sparse tensors",
        "The test's masked option does not fit the op, or gradcheck refuses a sparse output or gradient.",
        "The gradient of the stored elements is right, and the test passes once it is set up for them.",
        "Pass masked=True if only stored elements get a gradient. Call to_dense() on a sparse output.",
    ),
    CatalogEntry(
        "nondeterminism", "reordering", False, "the gradient is right, sums change their order",
        "Atomic additions land in another order on each run, and rounding depends on the order.",
        "Repeats differ by a few units of rounding.",
        "Pass a nondet_tol just above the spread: about 1e-12 in float64.",
    ),
    CatalogEntry(
        "nondeterminism", "randomness", False, "the gradient is right, the op draws random numbers",
        "Each call draws new random numbers, so the differences compare different functions.",
        "Repeats agree once the generators are seeded, and the gradient is then right.",
        "Seed the generator inside the checked function, or put the module in eval mode.",
    ),
    CatalogEntry(
        "pass", None, False, "the gradient is right",
        "No trial failed, the gradient was confirmed, and no other check found anything.",
        "Finite differences with error bars agree with the backward.",
        "Nothing to do.",
    ),
    CatalogEntry(
        "skipped", None, False, "not checked",
        "The op could not be run here, as when it names a device that this machine lacks. A note says why.",
        "None: the op did not run.",
        "Run it where it has what it needs.",
    ),
)  # fmt: skip

VERDICTS: tuple[Verdict, ...] = tuple(dict.fromkeys(entry.verdict for entry in ENTRIES))
_BY_LABEL = {(entry.verdict, entry.cause): entry for entry in ENTRIES}


def budget_advice(budget: float | None) -> str:
    """The remedy for an op that is inconclusive only because its time ran out."""
    return f"Raise the budget above {budget or 0:g} s, or check smaller inputs or fewer of them."


def entry_for(verdict: Verdict, cause: str | None) -> CatalogEntry:
    return _BY_LABEL[verdict, cause]


def precedence(verdict: Verdict, cause: str | None) -> int:
    return ENTRIES.index(entry_for(verdict, cause))


def lookup(name: str) -> list[CatalogEntry]:
    """The entries that a verdict, a cause or `verdict/cause` names."""
    return [entry for entry in ENTRIES if name in (entry.verdict, entry.cause, entry.label)]
