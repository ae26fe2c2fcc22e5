"""Trains with synchronized batch norm, as one of `count` processes: `python -m tests.two_hosts port rank count`."""

import json
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import jaxnorm.linen

SHARES = (13, 4)


def main(port, rank, count):
    if count > 1:
        jax.distributed.initialize(f"127.0.0.1:{port}", count, rank, coordinator_bind_address=f"127.0.0.1:{port}")
    mesh = jax.make_mesh((count,), ("hosts",), axis_types=(jax.sharding.AxisType.Auto,))
    x = (
        np.random.default_rng(0).normal(size=(sum(SHARES), 6)).astype("float32")
        + np.arange(17, dtype="float32")[:, None]
    )
    if count > 1:
        x = np.split(x, [SHARES[0]])[rank]
        x = np.pad(x, ((0, max(SHARES) - len(x)), (0, 0)), constant_values=np.nan)
    x = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, P("hosts")), x)
    dense, norm = nn.Dense(6, use_bias=False), jaxnorm.linen.BatchNorm(False, momentum=0.5, axis_name="hosts")
    key, example = jax.random.key(0), np.ones((1, 6), "float32")
    state = norm.init(key, example)
    params, stats = jax.device_get(((dense.init(key, example), state["params"]), state["batch_stats"]))

    @jax.shard_map(mesh=mesh, in_specs=(P(), P(), P("hosts")), out_specs=P())
    def loss(params, stats, x):
        mask = ~jnp.isnan(x[:, :1])
        x = jnp.where(mask, x, 0)
        variables = {"params": params[1], "batch_stats": stats}
        y, new = norm.apply(variables, dense.apply(params[0], x), mask=mask, mutable="batch_stats")
        return jax.lax.psum(jnp.sum(mask * (y - jnp.sin(x)) ** 2), "hosts") / sum(SHARES), new["batch_stats"]

    @jax.jit
    def train(params, stats, x):
        gradients, stats = jax.grad(loss, has_aux=True)(params, stats, x)
        return optax.apply_updates(params, jax.tree.map(lambda g: -0.1 * g, gradients)), stats

    for _ in range(5):
        params, stats = train(params, stats, x)
    print(json.dumps([np.asarray(leaf).tolist() for leaf in jax.tree.leaves((params, stats))]))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
