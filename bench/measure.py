"""How contenders are timed, and the record that a suite yields."""

import statistics
from functools import partial

import jax

from jaxnorm._timing import race


def on_cpu():
    return jax.default_backend() == "cpu"


def compare(functions, *args, seconds=0.7, **own_args):
    """Median seconds for each jitted function: device time on a GPU, and elsewhere wall time, in turn.

    A keyword gives the function of that name other arguments.
    """
    jitted = {name: jax.jit(function) for name, function in functions.items()}
    if jax.default_backend() == "gpu":
        from jax.experimental.mosaic.gpu import profiler

        return {
            name: statistics.median(profiler.measure(f, iterations=15)(*own_args.get(name, args))[1]) / 1e3
            for name, f in jitted.items()
        }
    return race({name: partial(f, *own_args.get(name, args)) for name, f in jitted.items()}, seconds)


def record(case, what, values, unit="s", **facts):
    """One row of a table. Smaller values are better."""
    return {"case": str(case), "what": what, "unit": unit, "values": values, **facts}
