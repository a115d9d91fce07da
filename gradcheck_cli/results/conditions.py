"""What a finding holds for code to read, where its summary and evidence are for people."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypedDict


class _Conditions(TypedDict, total=False):
    # How the op was called; see `Wrappers` and `Point.sparsity`
    pinned: bool  # with every generator reset before each call
    shielded: bool  # on fresh copies, since it works in place
    through_grad: bool  # by backward() and .grad
    conventions: list[str]  # with what these leave out of the gradient held fixed
    sparse: bool
    masked: bool  # stock gradcheck's option

    # What tells two findings of one verdict apart, as a baseline must
    subject: str  # a stable name for what it is about: a node, a tensor, or a kind of doubt
    stage: str  # in which the op failed or strayed, such as "backward"
    raised: str  # the first line of the exception
    raises_in_backward: bool  # on inputs that the forward takes
    rule: str  # the first of autograd's rules that the op breaks, as the contract check names them
    rules: list[str]  # all of them
    relaid: list[str]  # the inputs whose layout it misreads

    # Why a result is inconclusive
    ours: bool  # gradcheck-doctor itself failed
    unearned: bool  # something that was asked for is not checked; `unchecked` says what
    disk_full: bool
    too_noisy: bool  # the error bars of finite differences would hide a gross error
    draws: bool  # the op or its reference draws random numbers

    # What a check needs for its advice and its stand-alone script
    remedy: str  # what to do about it, where that is more exact than the catalog's for its cause
    limit: float  # the largest difference that is no defect
    witness: Literal["float64", "reference"] | None  # the more precise forward that the op was held to

    # Memory, and large sizes
    setup: dict[str, Any]  # the fields of the memory check's `Setup`
    axes: list[int | None]  # along which each input was repeated
    periods: int  # how many times
    sums: list[int]  # the inputs whose gradient is a sum over the repeats
    peak_bytes: int  # for each repeat

    # The contract
    factor: float  # by which a cotangent was scaled up
    replaces_grad: bool  # the backward overwrites .grad, and does not add to it

    # Finite differences
    error: float  # the part of the error that is proven
    step: float  # of a difference that shows it
    distance: float  # it showed only after each input was moved off a kink, by this share
    in_float64: bool  # it was proven in the op's float64 run
    direction: dict[str, Any] | None  # in which whole inputs were moved at once
    kinds: list[str]  # the conventions that the user's test steps outside

    # The reference, and modes
    result: str  # the output or gradient that differs
    disagreement: str  # how it differs, such as "factor"
    entry: Any  # the worst one: its indices, or in a mode its place among the real numbers
    bound: float  # what rounding explains there
    beyond_bound: bool  # that entry alone is past it
    relative_error: float  # summed over all entries
    through: list[float]  # the position of the only output with a cotangent, and the factor on that
    detached: str  # the output that carries no gradient
    way: str  # of calling the op in the mode
    circumstance: str  # the same in words
    options: dict[str, Any]  # of the mode's ways
    arguments: dict[str, Any]  # of that way, as plain values
    opcheck: str  # the test of torch.library.opcheck that failed
    in_place: bool
    position: int  # of the result that differs, among the outputs and derivatives
    off_ties: bool  # it showed on inputs that were moved a little
    all_zero: bool  # that result is zero everywhere

    # A kernel's test
    rate: str  # a sentence on how often its results are off

    # What a scan adds
    in_step: bool  # it was seen in the training step, and not on an op's call made alone
    in_replay: bool  # it was seen when that step was replayed
    names: list[str]  # of the parameters that it affects
    harm: list[str]  # sentences on what it does to them
    vague: bool  # the place where a NaN begins is not known exactly


if TYPE_CHECKING:
    Conditions = _Conditions
else:
    Conditions = dict[str, Any]  # so that a stored report is read whole, with keys of other releases
