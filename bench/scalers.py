"""Fit and transform from NumPy input against scikit-learn, and `running` against a plain Welford update."""

import timeit
import tracemalloc
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import compose, decomposition, preprocessing

import jaxnorm as jn
from bench.features import fit_and_apply
from bench.measure import record
from jaxnorm._timing import race

FIRST, SECOND = tuple(range(8)), tuple(range(8, 16))
GROUPS = [("a", preprocessing.StandardScaler(), list(FIRST)), ("b", preprocessing.RobustScaler(), list(SECOND))]
PAIRS = {
    "zscore": (jn.scalers.zscore, preprocessing.StandardScaler),
    "minmax": (jn.scalers.minmax, preprocessing.MinMaxScaler),
    "maxabs": (jn.scalers.maxabs, preprocessing.MaxAbsScaler),
    "robust": (jn.scalers.robust, preprocessing.RobustScaler),
    "quantile": (jn.scalers.quantile, preprocessing.QuantileTransformer),
    "power": (jn.scalers.power, preprocessing.PowerTransformer),
    "columns": (
        partial(jn.scalers.columns, fits={FIRST: jn.scalers.zscore, SECOND: jn.scalers.robust}),
        partial(compose.ColumnTransformer, GROUPS, remainder="passthrough"),
    ),
    "whiten": (partial(jn.scalers.whiten, method="pca"), partial(decomposition.PCA, whiten=True)),
    "unit_norm": (lambda x: jn.unit_norm, preprocessing.Normalizer),
}
TABLES = [
    ((500, 20), "float64"),
    ((500, 20), "float32"),
    ((4000, 30), "float32"),
    ((30_000, 50), "float64"),
    ((200_000, 64), "float32"),
    ((2_000_000, 64), "float32"),
]
BATCHES = [(1, 17), (64, 17), (256, 48), (2048, 87), (4096, 376)]


def _peak_bytes(run):
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def _their_fit_and_apply(make, x):
    with warnings.catch_warnings(action="ignore"):
        return make().fit_transform(x)


def _tables(wanted):
    for shape, dtype in TABLES:
        note = ", our output float32" if dtype == "float64" else ""
        cases = {name: f"{name} {shape[0]}×{shape[1]} {dtype}{note}" for name in PAIRS}
        x = np.random.default_rng(0).standard_normal(shape, dtype) + 3 if any(map(wanted, cases.values())) else None
        for name, (ours, theirs) in PAIRS.items():
            if not wanted(cases[name]):
                continue
            runs = {
                "jaxnorm": partial(fit_and_apply(ours), x),
                "scikit-learn": partial(_their_fit_and_apply, theirs, x),
            }
            if name in ("power", "quantile") and shape[0] >= 200_000:  # These take minutes, and are warm by now.
                times = {
                    k: timeit.timeit(lambda run=run: jax.block_until_ready(run()), number=1) for k, run in runs.items()
                }
            else:
                times = race(runs, rounds=5)
            yield record(cases[name], "fit and transform", times)
            if shape[0] == 200_000 and name != "unit_norm":  # That one allocates in XLA, unseen by tracemalloc.
                peaks = {library: _peak_bytes(run) / x.nbytes for library, run in runs.items()}
                yield record(cases[name], "peak memory", peaks, "× input")


def _welford(state, x):
    count, mean, squares = state
    total, apart = count + len(x), x.mean(0) - mean
    return total, mean + apart * len(x) / total, squares + len(x) * (x.var(0) + apart * apart * count / total)


def _in_a_scan(update):
    return lambda state, batches: jax.lax.scan(lambda state, x: (update(state, x), None), state, batches)[0]


def _running(wanted):
    for rows, features in BATCHES:
        if not wanted(case := f"running {rows}×{features}"):
            continue
        batches = jax.random.normal(jax.random.key(0), (20 if rows > 256 else 200, rows, features))
        contenders = {
            "jaxnorm": (lambda scaler, x: scaler.update(x), jax.device_put(jn.scalers.running(batches[0, 0]))),
            "jax.numpy": (_welford, (jnp.zeros(()), jnp.zeros(features), jnp.zeros(features))),
        }
        for what, wrap, x in (
            ("jitted update", lambda f: f, batches[0]),
            (f"scan of {len(batches)}", _in_a_scan, batches),
        ):
            yield record(
                case, what, race({k: partial(jax.jit(wrap(f)), state, x) for k, (f, state) in contenders.items()})
            )


def scalers(wanted):
    yield from _tables(wanted)
    yield from _running(wanted)
