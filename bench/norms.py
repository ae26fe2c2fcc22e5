"""Suites of single layers."""

import time
from functools import partial

import flax.linen
import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm as jn
import jaxnorm.linen
import jaxnorm.nnx
from bench import cases
from bench.cases import Case
from bench.contenders import with_implementation
from bench.measure import compare, on_cpu, record
from jaxnorm._commands.contenders import arrays, layer_options, linen_forward
from jaxnorm._timing import race, training_step

LIBRARIES = {"jaxnorm": jaxnorm, "flax": flax}
FIVE = [
    Case("layer", (1500, 640)),
    Case("rms", (1500, 640)),
    Case("batch", (24, 20, 20, 96)),
    Case("group", (24, 20, 20, 96)),
    Case("instance", (24, 20, 20, 96)),
]


def _forwards(case):
    return {name: linen_forward(case, library.linen) for name, library in LIBRARIES.items()}


def _steps(forwards):
    return {name: training_step(forward) for name, forward in forwards.items()}


def norms(wanted):
    """Forward and step, against Flax."""
    for case in filter(wanted, cases.CPU if on_cpu() else cases.ACCELERATOR):
        dy, *args = arrays(case)
        forwards = _forwards(case)
        for what, functions, inputs in (("forward", forwards, args), ("step", _steps(forwards), (dy, *args))):
            times = compare(functions, *inputs, seconds=0.5)
            if on_cpu():  # PyTorch and the floor are timed so, with no contender in between to empty the caches.
                times |= compare({"alone": functions["jaxnorm"]}, *inputs, seconds=0.3)
            yield record(case, what, times, input_bytes=case.bytes, traffic=case.floor(what))


def formula(wanted):
    """The XLA path, which runs where no kernel does."""
    for case in filter(wanted, FIVE + cases.XLA_ON_CPU):
        dy, *args = arrays(case)
        forwards = _forwards(case)
        forwards["jaxnorm"] = with_implementation("xla", forwards["jaxnorm"])
        yield record(case, "forward", compare(forwards, *args))
        yield record(case, "step", compare(_steps(forwards), dy, *args))


def _function(case):
    if case.norm == "rms":
        return lambda x, scale, _: jn.rms_norm(x, scale)
    if case.norm == "batch":
        return lambda *args: jn.batch_norm(*args)[0]
    return partial(getattr(jn, f"{case.norm}_norm"), **({"num_groups": case.groups} if case.norm == "group" else {}))


def _nnx_step(case, library):
    name, options = layer_options(case, library is jaxnorm)
    layer = getattr(library.nnx, name)(case.channels, rngs=flax.nnx.Rngs(0), **options)
    return layer, flax.nnx.value_and_grad(lambda layer, x, dy: jnp.vdot(layer(x), dy), argnums=(0, 1))


def interfaces(wanted):
    """Each way to call a norm, in wall time. The function's peer is Flax's linen layer."""
    for case in filter(wanted, [c._replace(shape=shape) for c in FIVE for shape in cases.three_sizes(c.shape)]):
        dy, *args = arrays(case)
        linen = _forwards(case)
        for api, forwards in (("function", linen | {"jaxnorm": _function(case)}), ("linen", linen)):
            yield record(case, f"{api}, eager forward", race({k: partial(f, *args) for k, f in forwards.items()}, 0.15))
            for mode, wrap in (("eager", lambda f: f), ("jit", jax.jit)):
                steps = {name: partial(wrap(step), dy, *args) for name, step in _steps(forwards).items()}
                yield record(case, f"{api}, {mode} step", race(steps, 0.25))
        layers = {name: _nnx_step(case, library) for name, library in LIBRARIES.items()}
        yield record(case, "nnx, eager forward", race({k: partial(m, args[0]) for k, (m, _) in layers.items()}, 0.15))
        for mode, wrap in (("eager", lambda f: f), ("jit", flax.nnx.jit)):
            steps = {name: partial(wrap(step), layer, args[0], dy) for name, (layer, step) in layers.items()}
            yield record(case, f"nnx, {mode} step", race(steps, 0.25))


def transformed(wanted):
    """Steps with a padding mask, under vmap, and with a fused residual."""
    for case in filter(wanted, [c._replace(shape=(32, 200, 256)) for c in FIVE]):
        dy, *args = arrays(case)
        mask = (np.arange(200) < np.linspace(60, 200, 32)[:, None])[..., None]
        # Flax's GroupNorm cannot take a mask that broadcasts.
        masks = {
            "jaxnorm": jnp.asarray(mask),
            "flax": jnp.broadcast_to(mask, case.shape if case.norm == "group" else mask.shape),
        }
        forwards = _forwards(case)
        masked = {
            name: lambda dy, masks, *args, name=name, f=f: training_step(partial(f, mask=masks[name]))(dy, *args)
            for name, f in forwards.items()
        }
        yield record(case, "masked step", compare(masked, dy, masks, *args))
        mapped = {name: jax.vmap(f, (0, None, None)) for name, f in forwards.items()}
        stacked = [a.reshape(4, 8, 200, 256) for a in (dy, args[0])]
        yield record(case, "vmap step", compare(_steps(mapped), *stacked, *args[1:]))
        if case.norm == "layer":
            added = {"jaxnorm": jn.add_layer_norm, "flax": lambda x, r, *p, f=forwards["flax"]: (f(x + r, *p), x + r)}
            yield record(case, "residual step", compare(_steps(added), (dy, dy + 1), args[0], dy - 1, *args[1:]))


def sharded(wanted):
    """Steps on a batch that is split over all devices: four on a CPU."""
    jax.config.update("jax_num_cpu_devices", 4)
    for case in filter(wanted, [c._replace(shape=(32, 200, 256)) for c in FIVE]):
        for mode in ("shard_map", "explicit", "automatic"):
            kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
            mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(kind,))
            specs = P("data"), P("data"), P(), P()
            args = jax.device_put(arrays(case), tuple(NamedSharding(mesh, spec) for spec in specs))
            forwards = _forwards(case)
            if mode == "shard_map":
                options = {"axis_name": "data"} if case.norm == "batch" else {}
                forwards = {
                    name: jax.shard_map(
                        linen_forward(case, library.linen, **options),
                        mesh=mesh,
                        in_specs=specs[1:],
                        out_specs=P("data"),
                    )
                    for name, library in LIBRARIES.items()
                }
            if mode == "explicit" and case.norm == "group":  # Flax's fails on explicit axes
                forwards["flax"] = jax.sharding.auto_axes(forwards["flax"], out_sharding=P("data"))
            with jax.set_mesh(mesh):
                yield record(case, f"{mode} step", compare(_steps(forwards), *args))


def whitening(wanted):
    """The step of decorrelated batch norm, beside batch norm's."""
    for case in filter(wanted, [Case("batch", (32, 28, 28, 64)), Case("batch", (256, 512))]):
        for size, method in ((16, "zca"), (64, "zca"), (64, "newton")):
            options = {"num_groups": case.channels // size, "method": method}
            forwards = {
                "jaxnorm": lambda *a, o=options: jn.decorrelated_batch_norm(*a, **o)[0],
                "batch norm": _function(case),
            }
            yield record(case, f"{method} step, groups of {size}", compare(_steps(forwards), *arrays(case)))


def costs(wanted):
    """The memory that the backward pass keeps, and the time to compile a step whose kernels are loaded."""
    for case in filter(wanted, FIVE):
        dy, *args = arrays(case)
        kept, seconds = {}, {}
        for name, forward in _forwards(case).items():
            kept[name] = sum(a.nbytes for a in jax.tree.leaves(jax.vjp(forward, *args)[1])) / case.bytes
            jax.jit(training_step(forward)).lower(dy, *args)
            jax.clear_caches()
            start = time.perf_counter()
            jax.jit(training_step(forward)).lower(dy, *args).compile()
            seconds[name] = time.perf_counter() - start
        yield record(case, "memory kept", kept, unit="× input")
        yield record(case, "compile", seconds)
