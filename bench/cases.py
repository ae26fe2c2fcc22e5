"""The shapes that are timed."""

from jaxnorm._commands.contenders import Case


def three_sizes(shape):
    """A tiny shape, this one, and ten times this one."""
    return (2, *[3] * (len(shape) - 2), 64), shape, (10 * shape[0], *shape[1:])


LARGE = 1e6  # From this many bytes of input on, a case counts in the summary.
BF16 = "bfloat16"
CPU = [
    Case("layer", (64, 256)),
    Case("layer", (2048, 768)),
    Case("layer", (4096, 4096)),
    Case("layer", (2048, 768), BF16),
    Case("rms", (2048, 768)),
    Case("batch", (256, 512)),
    Case("batch", (32, 28, 28, 64)),
    Case("batch", (32, 56, 56, 64)),
    Case("group", (4, 32, 32, 320)),
    Case("group", (4, 32, 32, 320), activation="silu"),
    Case("instance", (4, 64, 64, 64)),
    Case("local", (16, 27, 27, 96)),
    # Channels first
    Case("local", (16, 96, 27, 27), first=True),
    Case("batch", (32, 64, 28, 28), first=True),
    Case("batch", (64, 512, 7, 7), first=True),
    Case("group", (4, 320, 32, 32), first=True),
    Case("instance", (4, 64, 64, 64), first=True),
    Case("layer", (8, 96, 56, 56), first=True),
    # Odd sizes and other types
    Case("layer", (9001, 97)),
    Case("layer", (40000, 12)),
    Case("layer", (7, 100003)),
    Case("rms", (13, 211, 1000), BF16),
    Case("rms", (32768, 64), "float16"),
    Case("batch", (37, 19, 19, 51)),
    Case("batch", (16, 100, 100, 3)),
    Case("batch", (250, 3000)),
    Case("batch", (32, 28, 28, 128), BF16),
    Case("group", (3, 45, 45, 90), groups=6),
    Case("group", (8, 32, 32, 256), BF16, activation="silu"),
    Case("group", (2048, 512)),
    Case("instance", (48, 7, 7, 250)),
    # Short sets
    Case("layer", (170000, 2)),
    Case("layer", (300, 211, 6)),
    Case("rms", (70000, 8)),
    Case("group", (5000, 160)),
    Case("batch", (3, 150000)),
    Case("instance", (300, 2, 2, 384)),
    Case("instance", (300, 384, 2, 3), first=True),
    # Tiny
    Case("layer", (1, 8)),
    Case("rms", (4, 128)),
    Case("batch", (8, 16)),
    Case("group", (2, 8, 8, 32), groups=8),
    Case("instance", (2, 8, 8, 4)),
    # Fixed statistics
    Case("batch", (32, 28, 28, 64), inference=True),
    Case("batch", (3000, 700), inference=True),
    Case("batch", (6, 64, 56, 56), first=True, inference=True),
]

# For the XLA path, beside the five usual ones.
XLA_ON_CPU = [
    Case("layer", (6, 500, 896)),
    Case("layer", (30000, 80)),
    Case("layer", (1200, 1536), BF16),
    Case("layer", (6, 48, 60, 60), first=True),
    Case("rms", (700, 3072)),
    Case("batch", (40, 17, 17, 160)),
    Case("batch", (1000, 700)),
    Case("batch", (20, 48, 30, 30), first=True),
    Case("group", (6, 24, 24, 384), activation="silu"),
    Case("instance", (6, 80, 80, 40)),
]

ACCELERATOR = [
    Case("layer", (16384, 1024), BF16),
    Case("layer", (16384, 4096), BF16),
    Case("layer", (16384, 4096)),
    Case("layer", (4096, 16384), BF16),
    Case("rms", (16384, 4096), BF16),
    Case("rms", (1048576, 128), BF16),
    Case("batch", (256, 56, 56, 64), BF16),
    Case("batch", (256, 14, 14, 1024), BF16),
    Case("batch", (128, 56, 56, 256)),
    Case("group", (32, 64, 64, 320), BF16),
    Case("group", (8, 256, 256, 128), BF16),
    Case("group", (32, 64, 64, 320), BF16, activation="silu"),
    Case("instance", (16, 128, 128, 256), BF16),
    Case("local", (256, 55, 55, 96)),
    # Odd sizes
    Case("layer", (50021, 1000), BF16),
    Case("layer", (400003, 64), "float16"),
    Case("rms", (2001, 32768), BF16),
    Case("rms", (30011, 2500)),
    Case("batch", (97, 45, 45, 96), BF16),
    Case("group", (19, 48, 40, 640), "float16", activation="silu"),
    Case("instance", (7, 150, 150, 96)),
]
