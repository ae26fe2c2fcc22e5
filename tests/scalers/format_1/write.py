"""Write the stored scalers in this folder. Run it only with jaxnorm 0.1.0 (commit 74e6786), which has format 1."""

import pickle
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from flax import nnx

import jaxnorm.linen
import jaxnorm.nnx
from jaxnorm import scalers

FITS = {
    "zscore": partial(scalers.zscore, center=False),
    "minmax": partial(scalers.minmax, feature_range=(-1, 2), clip=True),
    "meannorm": scalers.meannorm,
    "maxabs": scalers.maxabs,
    "robust": partial(scalers.robust, quantile_range=(10, 80)),
    "log": scalers.log,
    "log1p": partial(scalers.log, form="log1p"),
    "signed_log": partial(scalers.log, form="signed"),
    "clip": partial(scalers.clip, bounds=([1, 2, 3], 6)),
    "clip_quantiles": partial(scalers.clip, quantile_range=(20, 90)),
    "whiten_zca": partial(scalers.whiten, epsilon=0.01),
    "whiten_pca": partial(scalers.whiten, method="pca", ddof=1),
    "whiten_cholesky": partial(scalers.whiten, method="cholesky"),
    "chain": lambda x: scalers.chain(x, scalers.log, scalers.robust),
}
TABLE = pd.DataFrame(np.exp(np.sin(np.arange(60.0) ** 2).reshape(20, 3) + np.arange(3.0)), columns=["a", "b", "c"])


def leaves(tree):
    return {jax.tree_util.keystr(path, simple=True, separator="/"): a for path, a in jax.tree.leaves_with_path(tree)}


def stored_forms(scaler):
    """The trees that a checkpoint can hold."""
    return {
        "nnx": nnx.to_pure_dict(nnx.state(jaxnorm.nnx.Scale(scaler))),
        "linen": jaxnorm.linen.Scale.variables_of(scaler),
        "bare": scaler,
    }


if __name__ == "__main__":
    folder, everything, pickled = Path(__file__).parent, {}, {}
    for name, fit in FITS.items():
        scaler = fit(TABLE)
        scalers.save(scaler, folder / f"{name}.npz")
        pickled[name] = scaler
        everything[name] = stored_forms(scaler) | {"output": scaler(1.5 * TABLE)}
    (folder / "scalers.pickle").write_bytes(pickle.dumps(pickled))
    np.savez_compressed(folder / "checkpoints.npz", **leaves(everything))
