"""What a tool did to a model."""

import dataclasses
import logging
import warnings
from collections.abc import Callable, Iterable


@dataclasses.dataclass(frozen=True)
class Report:
    """The layers that a tool changed, and those that it left alone with the reason, by path.

    Each tool passes one to its `report` argument, such as `print` or a list's `append`. The default
    logs it under "jaxnorm", as a warning if a layer was left alone.
    """

    tool: str
    changed: list[str]
    left_alone: dict[str, str]

    def __str__(self) -> str:
        lines = [f"{self.tool} changed {', '.join(self.changed) or 'nothing'}."]
        for reason in dict.fromkeys(self.left_alone.values()):
            first, *more = (path for path, own in self.left_alone.items() if own == reason)
            lines.append(f"  It left {first}{f' and {len(more)} more' if more else ''} alone: {reason}.")
        return "\n".join(lines)


Reporter = Callable[[Report], object]


def log(report: Report) -> None:
    logging.getLogger("jaxnorm").log(logging.WARNING if report.left_alone else logging.INFO, "%s", report)


def warn_if_unchanged(report: Report) -> None:
    """A tool that finds nothing to do has probably missed what the user meant."""
    if not report.changed:
        warnings.warn(str(report), stacklevel=3)


def path_name(path: Iterable[object]) -> str:
    return "/" + "/".join(map(str, path))
