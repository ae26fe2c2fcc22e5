"""Tables and a plot from the recorded rows."""

import statistics

from bench.cases import LARGE


def _format(value, unit):
    if value is None:
        return ""
    if unit == "error":
        return f"{value:.0e}" if value else "0"
    if unit != "s":
        return f"{value:.2f} {unit}"
    return f"{value * 1e6:.0f} µs" if value < 0.1 else f"{value * 1e3:.0f} ms"


def ratios(row):
    """How many times faster jaxnorm is than each peer. All tables and the plot take their figures from here."""
    values = dict(row["values"])
    if "jaxnorm" not in values or row["unit"] == "error":
        return {}
    ours, torch = values.pop("jaxnorm"), [values.pop(name) for name in ("torch", "torch.compile") if name in values]
    alone = values.pop("alone", ours)
    values |= {"PyTorch": min(torch)} if torch else {}
    return {name: value / (alone if name in ("PyTorch", "floor") else ours) for name, value in values.items()}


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


def _spread(values):
    return [f"{f(values):.2f}" for f in (statistics.geometric_mean, min, max)]


def _summary_of_norms(rows):
    large = [row for row in rows if row["input_bytes"] >= LARGE and not row["case"].startswith("local")]
    body = []
    for what in ("forward", "step"):
        found = [ratios(row) for row in large if row["what"] == what]
        for peer in dict.fromkeys(name for row in found for name in row):
            body.append([what, peer, *_spread([row[peer] for row in found if peer in row])])
    header = ["The five norms, on 1 MB or more", "Peer / jaxnorm", "Geometric mean", "Lowest", "Highest"]
    return markdown_table(header, body)


def _models(rows):
    """Each contender's speed against Flax's, and how much of the time that Flax's norms cost it saves."""
    names, summary = ["jaxnorm", "fused", "no norm"], []
    for what in dict.fromkeys(row["what"] for row in rows):
        times = [row["values"] for row in rows if row["what"] == what]
        speeds = {name: [own["flax"] / own[name] for own in times] for name in names}
        saved = {name: sum(1 - 1 / speed for speed in speeds[name]) for name in names}
        for name in names:  # A share of a cost that is within the noise would mean nothing.
            share = f"{saved[name] / saved['no norm']:.0%}" if saved["no norm"] > 0.03 * len(times) else ""
            summary.append([what, name, *_spread(speeds[name]), share])
    body = [
        [row["case"], row["what"], _format(row["values"]["flax"], "s")]
        + [f"{row['values']['flax'] / row['values'][name]:.2f}" for name in names]
        for row in rows
    ]
    header = ["What", "Speed against Flax", "Geometric mean", "Lowest", "Highest", "Share of the norms' cost saved"]
    return [markdown_table(header, summary), markdown_table(["Model", "What", "Flax", *names], body)]


def markdown(results):
    own_pages = {("scalers",): "# Times of the scalers", ("tables",): "# Times of MLPs on large tables"}
    title = own_pages.get(tuple(results["suites"]), "# Benchmark results")
    parts = [title, "; ".join(f"{key} {value}" for key, value in results["machine"].items()) + "."]
    parts.append("A ratio above 1 means that jaxnorm is ahead. The floor's ratio is the share of it that is reached.")
    parts[-1] += ' On a CPU, the ratios to PyTorch and the floor use "alone", which is jaxnorm timed as they are.'
    for suite, rows in results["suites"].items():
        summary = [_summary_of_norms(rows)] if suite == "norms" else []
        parts += [f"## {suite}", *(_models(rows) if suite in ("models", "tables") else [*summary, _table(rows)])]
    return "\n\n".join(parts) + "\n"


def plot(results, path):
    """Each case's step, as each peer's time over jaxnorm's."""
    from matplotlib.figure import Figure

    rows = [row for row in results["suites"]["norms"] if row["what"] == "step"]
    figure = Figure(figsize=(8.5, 1.6 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for name, marker in {"flax": "o", "PyTorch": "s", "floor": "|"}.items():
        points = [(ratios(row)[name], i) for i, row in enumerate(rows) if name in ratios(row)]
        if points:
            axes.scatter(*zip(*points, strict=True), marker=marker, label=name, zorder=2)
    axes.axvline(1, color="gray")
    axes.set_yticks(range(len(rows)), [row["case"] for row in rows])
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set(
        xlabel="Time of forward + backward, over jaxnorm's", ylim=(len(rows), -1), title=results["machine"]["device"]
    )
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=110)
