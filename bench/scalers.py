"""Fit and transform from NumPy input, against scikit-learn."""

import tracemalloc
from functools import partial

import numpy as np
from sklearn import decomposition, preprocessing

import jaxnorm as jn
from bench.features import fit_and_apply
from bench.measure import record
from jaxnorm._timing import race

PAIRS = {
    "zscore": (fit_and_apply(jn.scalers.zscore), preprocessing.StandardScaler),
    "minmax": (fit_and_apply(jn.scalers.minmax), preprocessing.MinMaxScaler),
    "maxabs": (fit_and_apply(jn.scalers.maxabs), preprocessing.MaxAbsScaler),
    "robust": (fit_and_apply(jn.scalers.robust), preprocessing.RobustScaler),
    "whiten": (fit_and_apply(partial(jn.scalers.whiten, method="pca")), partial(decomposition.PCA, whiten=True)),
    "unit_norm": (jn.unit_norm, preprocessing.Normalizer),
}
TABLES = [
    ((500, 20), "float64"),
    ((500, 20), "float32"),
    ((30_000, 50), "float64"),
    ((200_000, 64), "float32"),
    ((2_000_000, 64), "float32"),
]


def _peak_bytes(run):
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def scalers(wanted):
    for shape, dtype in TABLES:
        cases = {name: f"{name} {shape[0]}×{shape[1]} {dtype}" for name in PAIRS}
        x = np.random.default_rng(0).standard_normal(shape, dtype) + 3 if any(map(wanted, cases.values())) else None
        for name, (ours, theirs) in PAIRS.items():
            if wanted(cases[name]):
                runs = {
                    "jaxnorm": partial(ours, x),
                    "scikit-learn": lambda x=x, theirs=theirs: theirs().fit_transform(x),
                }
                yield record(cases[name], "fit and transform", race(runs, rounds=5))
                if shape[0] == 200_000 and name != "unit_norm":  # which allocates in XLA, unseen by tracemalloc
                    yield record(
                        cases[name],
                        "peak memory",
                        {k: _peak_bytes(run) / x.nbytes for k, run in runs.items()},
                        "× input",
                    )
