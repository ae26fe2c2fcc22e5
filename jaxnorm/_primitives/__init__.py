"""JAX primitives, with their derivative, batching and lowering rules.

A kernel is opaque to JAX, so each pass is wrapped in a primitive that says how it transforms. A
`custom_vjp` would be shorter, but it breaks `jax.jvp`, and it would have to pick a kernel before the
platform is known. A norm has three primitives, because JAX builds reverse mode from two steps:

1. It differentiates `forward`. Our rule gives `forward` again, and `tangent`, which is linear in the
   inputs' changes.
2. It transposes the linear part. Our rule for `tangent` gives `backward`, the hand-derived gradient.

So `jax.grad` runs `forward` and `backward`, which have kernels, and `jax.jvp` runs `forward` and `tangent`.
Every further derivative comes from differentiating a primitive's formula.
"""
