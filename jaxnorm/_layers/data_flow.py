"""Which named value alone reads which other, in a traced model."""

import collections
from collections.abc import Iterator

from jax.extend.core import Jaxpr, Var, jaxprs_in_params


def all_jaxprs(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    yield jaxpr
    for equation in jaxpr.eqns:
        for inner in jaxprs_in_params(equation.params):
            yield from all_jaxprs(inner)


def sole_sources(top: Jaxpr) -> dict[str, str]:
    """For each name that alone reads another, that other name. Both are used once."""
    jaxprs = list(all_jaxprs(top))
    marks = [[e for e in jaxpr.eqns if e.primitive.name == "name"] for jaxpr in jaxprs]
    calls = collections.Counter(e.params["name"] for own in marks for e in own)
    found: dict[str, str] = {}
    for jaxpr, own in zip(jaxprs, marks, strict=True):
        inputs = [*jaxpr.outvars, *(v for e in jaxpr.eqns for v in e.invars)]
        reads = collections.Counter(v for v in inputs if isinstance(v, Var))
        once = [e for e in own if calls[e.params["name"]] == 1 and isinstance(e.invars[0], Var)]
        read_once = {e.outvars[0]: e.params["name"] for e in once if reads[e.outvars[0]] == 1}
        found |= {e.params["name"]: read_once[e.invars[0]] for e in once if e.invars[0] in read_once}
    return found
