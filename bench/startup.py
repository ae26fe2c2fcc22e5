"""What a new process pays before its first result."""

import json
import os
import subprocess
import sys
import tempfile

from bench.measure import record

_CHILD = """
import json, time, jax, jax.numpy as jnp
x = jnp.ones((64, 256)).block_until_ready()
times = [time.perf_counter()]
import jaxnorm
times.append(time.perf_counter())
jaxnorm.layer_norm(x, x[0], x[0]).block_until_ready()
times.append(time.perf_counter())
jax.block_until_ready(jax.vjp(jaxnorm.layer_norm, x, x[0], x[0])[1](x))
times.append(time.perf_counter())
print(json.dumps([b - a for a, b in zip(times, times[1:])]))
"""


def startup(wanted):
    """With an empty kernel cache, then with the cache that this left."""
    with tempfile.TemporaryDirectory() as cache:
        for case in filter(wanted, ("first process", "later process")):
            output = subprocess.check_output(
                [sys.executable, "-c", _CHILD], env=os.environ | {"NUMBA_CACHE_DIR": cache}
            )
            for what, seconds in zip(("import", "first forward", "first backward"), json.loads(output), strict=True):
                yield record(case, what, {"jaxnorm": seconds})
