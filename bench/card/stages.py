"""The stages of a run. Each has a process of its own, and appends a line of JSON to a file for each result."""

import json
import sys

from bench.card import cases


def _arrays(case, shapes):
    """Random values for each shape. In float32, x has a mean of 1,000 deviations, where a careless variance fails."""
    import jax
    import jax.numpy as jnp

    def fill(number, path, kind):
        values = jax.random.normal(jax.random.key(number), kind.shape)
        name = getattr(path[-1], "key", None)
        far = name == "x" and case.dtype == "float32" and not case.residual and case.norm != "local"
        return (jnp.exp(values) if name == "var" else values + 1e3 * far).astype(kind.dtype)

    leaves, tree = jax.tree.flatten_with_path(shapes)
    return tree.unflatten([fill(number, *leaf) for number, leaf in enumerate(leaves)])


def _error(got, want):
    """The largest difference in any array, over that array's largest true entry. NaN counts as 1."""
    import jax
    import jax.numpy as jnp

    errors = jax.tree.map(lambda a, b: abs(a.astype(b.dtype) - b).max() / abs(b).max(), got, want)
    return jnp.nan_to_num(jnp.array(jax.tree.leaves(errors)), nan=1, posinf=1).max()


def _contenders(case):
    """Each pass of the XLA path, of Flax and, where there is one, of the kernel. Then the passes' arguments."""
    import flax.linen
    import jax

    import jaxnorm.linen
    from bench.contenders import layer_program, with_implementation

    ours, theirs = layer_program(case, jaxnorm.linen).passes(), layer_program(case, flax.linen).passes()
    kernels = {"kernel": "cpu" if jax.default_backend() == "cpu" else "gpu"} if cases.has_kernel(case) else {}
    for what, (function, *shapes) in ours.items():
        by_name = {name: with_implementation(wanted, function) for name, wanted in ({"xla": "xla"} | kernels).items()}
        yield what, by_name | {"flax": theirs[what][0]}, _arrays(case, shapes)


def _errors(case, what, functions, args):
    """Against Flax's layer in float64."""
    import flax.linen
    import jax

    from bench.contenders import layer_program

    results = {name: jax.jit(function)(*args) for name, function in functions.items()}
    with jax.enable_x64():
        reference, *_ = layer_program(case._replace(dtype="float64"), flax.linen).passes()[what]
        want = jax.jit(lambda args: reference(*jax.tree.map(lambda a: a.astype("float64"), args)))(args)
        return {name: float(jax.jit(_error)(got, want)) for name, got in results.items()}


def _trial(case, what, errors, seconds):
    """What `auto` reads."""
    import jax
    import jax.numpy as jnp

    from jaxnorm._kernels.gpu.verdicts import Kind, Trial

    x = jax.ShapeDtypeStruct(case.shape, case.dtype)
    kind = Kind.of(case.norm != "rms", x, case.dtype, case.activation, case.residual)
    # Half precision is rounded once, and after a residual twice. Sums over a million rows leave more than 1e-5.
    right = errors["kernel"] <= max(3e-5, 2 * float(jnp.finfo(case.dtype).eps))
    lead = min(seconds["xla"], seconds["flax"]) / seconds["kernel"]
    return Trial(kind, what == "step", x.size, right, lead)._asdict() | {"kind": kind._asdict()}


def machine(report):
    import importlib.metadata

    import jax

    versions = {name: importlib.metadata.version(name) for name in ("jax", "flax")}
    report({"device": jax.devices()[0].device_kind, "platform": jax.default_backend(), **versions})


def sanitized(report, on_card):
    import jax

    for case in cases.SANITIZED if on_card else cases.ON_A_CPU[:1]:
        for _, functions, args in _contenders(case):
            jax.block_until_ready(jax.jit(functions["kernel"])(*args))
        report({"case": str(case)})


def jax_side(report, on_card):
    """The errors and times of the XLA path, the kernels and Flax, and the time of a copy, which gives the floor."""
    from bench.measure import compare

    for case in cases.ON_A_CARD if on_card else cases.ON_A_CPU:
        for what, functions, args in _contenders(case):
            errors = _errors(case, what, functions, args)
            seconds = compare(functions | {"copy": lambda trained, *_: trained["x"] + 1}, *args, seconds=0.02)
            seconds["floor"] = seconds.pop("copy") * case.floor(what) / (2 * case.bytes)
            trial = _trial(case, what, errors, seconds) if "kernel" in functions else None
            report({"case": str(case), "what": what, "errors": errors, "seconds": seconds, "trial": trial})


def pytorch(report, on_card):
    """Eager on every case first, as compiling may use up the time."""
    from bench.pytorch import timed

    listed = [case for case in (cases.ON_A_CARD if on_card else cases.ON_A_CPU) if not case.residual]
    for name, compiled in (("torch", False), ("torch.compile", True))[: 1 + on_card]:
        for case in listed:
            for what, seconds in timed(case, compiled).items():
                report({"case": str(case), "what": what, "seconds": {name: seconds}})


if __name__ == "__main__":
    stage, path, platform = sys.argv[1:]
    with open(path, "a", encoding="utf-8") as lines:

        def report(row):
            print(json.dumps(row), file=lines, flush=True)

        if stage == "machine":
            machine(report)
        else:
            {"sanitized": sanitized, "jax": jax_side, "pytorch": pytorch}[stage](report, platform == "gpu")
