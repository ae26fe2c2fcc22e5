"""JAX primitives, with all their derivative, batching and lowering rules.

They come in threes: `forward`, its derivative `tangent`, and `backward`, the transpose of that. Each is
defined by a formula, which gives the higher derivatives; only its lowering may pick a kernel.
A `custom_vjp` would be shorter, but would break `jax.jvp`.
"""
