"""Tables of the compiled programs, and their comparison with a stored run."""

from bench.report import markdown_table

_SLACK = 1.005  # Traffic may grow by this factor before a case counts as worse.
_MOST_KERNEL_TRAFFIC = 1.1


def _over_floor(row, name):
    traffic = row[name]["traffic"]
    return f"{traffic / row['floor']:.2f}" if row["floor"] else f"{traffic / 1e6:.0f} MB"


def _comparison(rows):
    header = ["Case", "What", "Traffic, jaxnorm / Flax", "jaxnorm", "Flax", "Kernels", "Temporary MB"]
    body = [
        [row["case"], row["what"], f"{row['jaxnorm']['traffic'] / row['flax']['traffic']:.3f}"]
        + [_over_floor(row, name) for name in ("jaxnorm", "flax")]
        + [" / ".join(str(row[name]["kernels"]) for name in ("jaxnorm", "flax"))]
        + [" / ".join(f"{row[name]['temporary'] / 1e6:.1f}" for name in ("jaxnorm", "flax"))]
        for row in rows
    ]
    return markdown_table(header, body)


def _kernel_table(rows):
    header = ["Case", "Step's traffic over the floor", "Registers", "Bytes spilled", "Columns worked on / width"]
    body = [
        [row["case"], _over_floor(row, "jaxnorm"), str(row["registers"]), str(row["spilled"]), f"{row['columns']:.2f}"]
        for row in rows
    ]
    return markdown_table(header, body)


def markdown(results):
    suites = results["suites"]
    parts = [
        f"# H100 traffic with JAX {results['jax']}",
        f"Compiled with Flax {results['flax']}. Nothing here was run: these are bytes, and not times. "
        "[The method](../../design.md#how-traffic-is-counted) says what they leave out.",
        "The columns jaxnorm and Flax give a layer's traffic as a multiple of the floor. "
        "Kernels and temporary memory are given for jaxnorm, then Flax. "
        "For the forms that Flax lacks, plain `jax.numpy` stands in its column.",
    ]
    for name, rows in suites.items():
        parts += (
            [f"## {name.capitalize()}", (_kernel_table if name == "kernels" else _comparison)(rows)] if rows else []
        )
    return "\n\n".join(parts) + "\n"


def problems(results, stored):
    """In words, each way in which `results` is worse than the `stored` run."""
    for suite, rows in results["suites"].items():
        before = {(row["case"], row["what"]): row for row in stored["suites"].get(suite, [])}
        for row in rows:
            name, now, old = f"{row['case']}, {row['what']}", row["jaxnorm"], before.get((row["case"], row["what"]))
            if row.get("spilled"):
                yield f"{name}: the kernels spill {row['spilled']} bytes"
            if "spilled" in row and now["traffic"] > _MOST_KERNEL_TRAFFIC * row["floor"]:
                yield f"{name}: the kernels move {_over_floor(row, 'jaxnorm')} times the floor"
            if old is None:
                yield f"{name}: there is no stored result"
                continue
            # Temporary memory is small beside the traffic, and is judged on the same scale.
            allowed = (_SLACK - 1) * old["jaxnorm"]["traffic"]
            for measure, slack in (("traffic", allowed), ("temporary", allowed), ("kernels", 0)):
                if now[measure] > old["jaxnorm"][measure] + slack:
                    yield f"{name}: {measure} rose from {old['jaxnorm'][measure]} to {now[measure]}"
