"""The case `large-index`: repeats the inputs past the limits of 32-bit offsets and of a grid."""
