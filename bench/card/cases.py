"""What is run on a card, the most important first, since a slow machine does not get to the end."""

from bench.cases import ACCELERATOR, BF16, Case

# The kernels join `auto` by kind of shape, so these cover the usual widths of both row norms.
_ROWS = [
    Case(norm, (2**25 // width, width), BF16) for width in (128, 512, 768, 2048, 5120) for norm in ("layer", "rms")
]
_RESIDUALS = [Case(norm, (8192, 4096), BF16, residual=True) for norm in ("layer", "rms")]
ON_A_CARD = ACCELERATOR[:14] + _ROWS + _RESIDUALS + ACCELERATOR[14:]

# One narrow and one wide row, each with a last chunk and a last tile that overlap.
SANITIZED = [Case("layer", (70, 201), activation="gelu"), Case("rms", (9, 8200), BF16, residual=True)]

ON_A_CPU = [Case("layer", (70, 201)), Case("rms", (9, 300), BF16, residual=True), Case("batch", (6, 5, 5, 8))]


def has_kernel(case):
    return case.norm in ("layer", "rms") and case.channels <= 16384
