"""The result of `diagnose`, and how it shows itself."""

from __future__ import annotations

import dataclasses
import html
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, overload

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True)
class Finding:
    """What `diagnose` measured at one norm. The fields that only a batch norm has are None for the others.

    Attributes:
        implementation: "Flax", or for our layers what `explain` says of the forward pass in training.
        set_size: The number of values that one mean and variance are taken over.
        offset: The largest mean of any set, in that set's standard deviations.
        dead_channels: How many of the `channels` never varied.
        mean_shift: How far the stored means are from those of all batches together, in standard deviations.
        std_ratio: The stored standard deviation over that of all batches together.
        staleness: How much the output would change with those statistics in place of the stored ones.
        output_change: How much it changes between training and evaluation mode. Both changes are root mean squares,
            in units of the output's own deviation, and weigh each channel by its γ.
        severity: The size of its worst fault. Above 1 there is `advice`.
    """

    path: str
    kind: str
    implementation: str
    set_size: int
    offset: float
    channels: int
    dead_channels: int
    mean_shift: float | None = None
    std_ratio: float | None = None
    staleness: float | None = None
    output_change: float | None = None
    severity: float = 0.0
    advice: str | None = None


_HEADS = ("layer", "kind", "output change", "mean shift", "std ratio", "dead", "mean / std", "set size", "runs on")


def _cells(finding: Finding) -> tuple[str, ...]:
    of_batch_norm = (finding.output_change, finding.mean_shift, finding.std_ratio)
    return (
        ("! " if finding.advice else "") + finding.path,
        finding.kind,
        *("" if number is None else f"{number:.2f}" for number in of_batch_norm),
        f"{finding.dead_channels}/{finding.channels}",
        f"{finding.offset:.1f}",
        str(finding.set_size),
        finding.implementation,
    )


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis(Sequence[Finding]):
    """A `Finding` for each norm, with the worst first. Print it, show it in a notebook, or call `plot`.

    Attributes:
        not_examined: The paths of norms that no batch reached, or that are of another class.
    """

    findings: tuple[Finding, ...]
    not_examined: tuple[str, ...] = ()

    @overload
    def __getitem__(self, index: int) -> Finding: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Finding]: ...
    def __getitem__(self, index: int | slice) -> Finding | Sequence[Finding]:
        return self.findings[index]

    def __len__(self) -> int:
        return len(self.findings)

    @property
    def alarms(self) -> tuple[Finding, ...]:
        """The findings that have advice. A healthy model has none."""
        return tuple(finding for finding in self if finding.advice)

    def _notes(self) -> Iterator[str]:
        for advice in dict.fromkeys(finding.advice for finding in self.alarms):
            paths = [finding.path for finding in self.alarms if finding.advice == advice]
            yield f"{', '.join(paths[:4])}{f' and {len(paths) - 4} more' if paths[4:] else ''}: {advice}"
        if not self.alarms:
            yield "No norm shows a fault on these batches."
        if self.not_examined:
            yield f"Not examined: {', '.join(self.not_examined)}."

    def __repr__(self) -> str:
        rows = [_HEADS, *map(_cells, self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligns = "<<" + ">" * 6 + "<"
        lines = ("  ".join(map(format, row, (f"{a}{w}" for a, w in zip(aligns, widths, strict=True)))) for row in rows)
        return "\n".join([*map(str.rstrip, lines), "", *self._notes()])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[str], alarm: bool = False) -> str:
            first, *rest = map(html.escape, cells)
            style = ' style="background: rgba(220, 60, 40, 0.18)"' if alarm else ""
            rest_of_row = "".join(f"<{tag}>{cell}</{tag}>" for cell in rest)
            return f'<tr{style}><{tag} style="text-align: left">{first}</{tag}>{rest_of_row}</tr>'

        body = "".join(row("td", _cells(finding), finding.advice is not None) for finding in self)
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        return f"{notes}<table><thead>{row('th', _HEADS)}</thead><tbody>{body}</tbody></table>"

    def plot(self, axes: Axes | None = None, *, most: int = 30) -> Axes:
        """Draw the severity of the `most` worst layers against the limit for an alarm. It needs Matplotlib."""
        import matplotlib.pyplot as plt

        shown = self.findings[:most][::-1]
        if axes is None:
            _, axes = plt.subplots(figsize=(7, 1.2 + 0.28 * len(shown)), layout="constrained")
        longest = max([2.0, *(finding.severity for finding in shown if finding.severity < float("inf"))])
        colors = ["tab:red" if finding.advice else "tab:blue" for finding in shown]
        axes.barh([f.path for f in shown], [min(f.severity, 1.05 * longest) for f in shown], color=colors)
        axes.axvline(1, color="black", linestyle="--", linewidth=1)
        axes.set_xlabel("size of the layer's worst fault (an alarm above 1)")
        return axes
