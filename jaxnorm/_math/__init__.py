"""The formulas, in plain `jax.numpy`. They define what every kernel must compute."""
