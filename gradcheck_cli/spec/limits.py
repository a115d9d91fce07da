"""How large a spec may be. docs/spec.md states the same figures."""

FILE_BYTES = 1_000_000
NESTING = 32
VALUES = 100_000  # in one file, with aliases and defaults expanded
CHARACTERS = 4_000_000  # of the keys and values in one file, likewise
ALIASES = 10_000
OPS = 2_000  # in one file
TRIALS = 100_000  # in one run
SEARCH_BUDGET = 10_000
FORMULA_LENGTH = 100
PROBLEMS = 30  # that a refusal lists
INTEGER = 2**62  # leaves room in 64 bits for the seeds that follow the first
