"""How contenders are timed, and the record that a suite yields."""

from functools import partial

import jax

from jaxnorm._timing import race_jitted


def on_cpu():
    return jax.default_backend() == "cpu"


def compare(functions, *args, seconds=0.7, **own_args):
    """Median seconds for each jitted function: device time on a GPU, and elsewhere wall time, in turn.

    A keyword gives the function of that name other arguments.
    """
    return race_jitted({name: partial(jax.jit(f), *own_args.get(name, args)) for name, f in functions.items()}, seconds)


def record(case, what, values, unit="s", **facts):
    """One row of a table. Smaller values are better."""
    return {"case": str(case), "what": what, "unit": unit, "values": values, **facts}
