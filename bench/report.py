"""Tables and a plot from the recorded rows."""

import re
import statistics


def _format(value, unit):
    if value is None:
        return ""
    if unit == "error":
        return f"{value:.0e}" if value else "0"
    if unit != "s":
        return f"{value:.2f} {unit}"
    return f"{value * 1e6:.0f} µs" if value < 0.1 else f"{value * 1e3:.0f} ms"


def ratios(row):
    """How many times faster jaxnorm is than each peer; PyTorch counts in its better form."""
    values = dict(row["values"])
    if "jaxnorm" not in values or row["unit"] == "error":
        return {}
    ours, torch = values.pop("jaxnorm"), [values.pop(name) for name in ("torch", "torch.compile") if name in values]
    alone = values.pop("alone", ours)
    return {name: value / ours for name, value in values.items()} | ({"PyTorch": min(torch) / alone} if torch else {})


def line(row):
    values = ", ".join(f"{name} {_format(value, row['unit'])}" for name, value in row["values"].items())
    return f"{row['case']:36} {row['what']:24} {values}"


def markdown_table(header, rows):
    return "\n".join("| " + " | ".join(cells) + " |" for cells in (header, ["---"] * len(header), *rows))


def _table(rows):
    names, peers = (list(dict.fromkeys(n for row in rows for n in of(row))) for of in (lambda r: r["values"], ratios))
    traffic = any("traffic" in row for row in rows)
    body = [
        [row["case"], row["what"]]
        + [_format(row["values"].get(name), row["unit"]) for name in names]
        + [f"{ratios(row)[peer]:.2f}" if peer in ratios(row) else "" for peer in peers]
        + ([f"{row['traffic'] / row['values']['jaxnorm'] / 1e9:.0f}" if "traffic" in row else ""] if traffic else [])
        for row in rows
    ]
    return markdown_table(["Case", "What", *names, *(f"{peer} / jaxnorm" for peer in peers), *["GB/s"] * traffic], body)


def _summary(rows):
    """Over the five norms in training, on inputs of 1 MB or more."""
    large = [row for row in rows if row.get("input_bytes", 0) >= 1e6 and not re.search("inference|local", row["case"])]
    body = []
    for what in ("forward", "step"):
        found = [ratios(row) for row in large if row["what"] == what]
        for peer in dict.fromkeys(name for row in found for name in row):
            values = [row[peer] for row in found if peer in row]
            body.append([what, peer, *(f"{f(values):.2f}" for f in (statistics.geometric_mean, min, max))])
    return markdown_table(["Inputs of 1 MB or more", "Peer / jaxnorm", "Geometric mean", "Lowest", "Highest"], body)


def markdown(results):
    parts = ["# Benchmark results", "; ".join(f"{key} {value}" for key, value in results["machine"].items()) + "."]
    parts.append("A ratio above 1 means that jaxnorm is ahead. The floor's ratio is the share of it that is reached.")
    parts[-1] += ' On a CPU, the ratio to PyTorch uses "alone", which is jaxnorm timed as PyTorch is.'
    for suite, rows in results["suites"].items():
        parts += [f"## {suite}", *([_summary(rows)] if suite == "norms" else []), _table(rows)]
    return "\n\n".join(parts) + "\n"


def plot(results, path):
    """Each case's step, as a multiple of Flax's speed."""
    from matplotlib.figure import Figure

    rows = [row for row in results["suites"]["norms"] if row["what"] == "step"]
    figure = Figure(figsize=(8.5, 1.6 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for name, marker in {"floor": "|", "torch": "s", "torch.compile": "^", "jaxnorm": "o"}.items():
        points = [(r["values"]["flax"] / r["values"][name], i) for i, r in enumerate(rows) if name in r["values"]]
        if points:
            axes.scatter(*zip(*points, strict=True), marker=marker, label=name, zorder=2)
    axes.axvline(1, color="gray")
    axes.set_yticks(range(len(rows)), [row["case"] for row in rows])
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set(
        xlabel="Speed of forward + backward, against Flax", ylim=(len(rows), -1), title=results["machine"]["device"]
    )
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=110)
