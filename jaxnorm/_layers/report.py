"""What a tool did to a model."""

import dataclasses
import logging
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
        return "\n".join(lines + [f"  It left {path} alone: {reason}." for path, reason in self.left_alone.items()])


Reporter = Callable[[Report], object]


def log(report: Report) -> None:
    logging.getLogger("jaxnorm").log(logging.WARNING if report.left_alone else logging.INFO, "%s", report)


def path_name(path: Iterable[object]) -> str:
    return "/" + "/".join(map(str, path))
