"""The checks, in the order of the evidence: a fault that an earlier one finds can look like any later one."""

from gradcheck_cli.checks.contract.check import ACCUMULATION, CONTRACT
from gradcheck_cli.checks.derivative.check import ARITHMETIC, CONFIRMATION, CONVENTIONS, DERIVATIVE
from gradcheck_cli.checks.explore.check import ADMISSION, CASES
from gradcheck_cli.checks.in_place.check import IN_PLACE
from gradcheck_cli.checks.large.check import LARGE, LARGE_IF_POSSIBLE
from gradcheck_cli.checks.memory.check import MEMORY
from gradcheck_cli.checks.modes.check import MODE_CHECKS
from gradcheck_cli.checks.reference.check import AGREEMENT, COMPARISON, OUTPUTS, SOUNDNESS
from gradcheck_cli.checks.repeatability.check import REPEATABILITY, REPEATS, VARIATION, VARYING_TRIALS
from gradcheck_cli.checks.stock.check import BATCHING, DISSECTION, EXPLANATION, RETRIALS, TRIALS
from gradcheck_cli.checks.survey.check import SURVEY

CHECKS = (
    SURVEY,  # does the op run, and how large is it?
    MEMORY,  # does it stay inside its tensors, and write all that it reads?
    IN_PLACE,  # must it be given fresh copies?
    REPEATS,  # must its generators be pinned, and do threads matter?
    ARITHMETIC,  # what does it compute in, and is there a more precise version of it?
    VARIATION,  # do its repeats differ by more than that arithmetic explains?
    CONTRACT,  # does it keep autograd's rules?
    REPEATABILITY,  # does it have a race or state?
    ACCUMULATION,  # if its backward fills .grad itself, does it add to what is there?
    OUTPUTS,  # does its forward agree with the reference, if it has one?
    SOUNDNESS,  # if the reference is to vouch for the gradient, is its own one right?
    COMPARISON,  # do outputs and gradients lie within its error bars?
    AGREEMENT,  # taking all seeds together, are those bars narrow enough?
    BATCHING,  # can trials be judged from shared Jacobians?
    TRIALS,  # what does the user's own test say?
    DISSECTION,  # what is a failing trial's error made of?
    DERIVATIVE,  # is the gradient provably wrong?
    RETRIALS,  # if it rests on a convention, do the trials pass within that?
    CONFIRMATION,  # taking all seeds together, is the gradient right?
    CONVENTIONS,  # do trials fail since they step outside one of torch's conventions?
    EXPLANATION,  # or through rounding, curvature or a kink?
    VARYING_TRIALS,  # or since the op's results vary?
    *MODE_CHECKS,  # do the other ways of calling it agree?
    LARGE,  # if that case is named, does it hold past the limits of 32-bit offsets and of a grid?
    CASES,  # which other inputs are worth exploring?
)
# What a result lists as `checked`. Each one that the plan wants is an obligation under that name.
SUBJECTS = tuple(
    check.name for check in (MEMORY, REPEATABILITY, CONTRACT, COMPARISON, DERIVATIVE, *MODE_CHECKS, LARGE)
)

# Short tables, with which the session asks one question about other inputs.
FIRST_CALL = (SURVEY,)
MEMORY_ONLY = (SURVEY, MEMORY)
VALIDITY = (ADMISSION,)  # of an explored case
VALUES_BY_REFERENCE = (COMPARISON,)  # this and the next follow FIRST_CALL or MEMORY_ONLY
VALUES_BY_SLOPES = (ARITHMETIC, OUTPUTS, DERIVATIVE, CONFIRMATION)
LARGE_SIZES = (LARGE_IF_POSSIBLE,)
HIDDEN_CAUSES = (SURVEY, MEMORY, REPEATS, ARITHMETIC, VARIATION, REPEATABILITY)  # of wrong values
