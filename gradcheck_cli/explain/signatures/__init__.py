"""Every message that `explain` knows, one module for each family."""

from gradcheck_cli.explain.signatures import (
    autograd,
    device,
    frameworks,
    functions,
    gradcheck,
    host,
    kernel_tests,
    opcheck,
    refusals,
)
from gradcheck_cli.explain.signatures.signature import Signature

__all__ = ["SIGNATURES", "Signature"]

SIGNATURES: tuple[Signature, ...] = (
    *device.SIGNATURES,
    *host.SIGNATURES,
    *gradcheck.SIGNATURES,
    *autograd.SIGNATURES,
    *functions.SIGNATURES,
    *refusals.SIGNATURES,
    *opcheck.SIGNATURES,
    *frameworks.CHECKERS,
    *kernel_tests.SIGNATURES,
    *frameworks.ASSERTIONS,
)
