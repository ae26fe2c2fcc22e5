"""The kernel that sorts rows by their segment, so that the other kernels can take each segment as one sample."""

from jaxnorm._kernels.cpu.codegen.call import Call
from jaxnorm._kernels.cpu.plan import ROWS_AHEAD


def ordering(call: Call, scratch: int, unit: int, first_step: int, last_step: int) -> None:
    """A counting sort. Segment s has the rows `order[starts[s] : starts[s + 1]]`, in their own order."""
    if unit == call.plan.units:
        return
    ids, order, starts, rows, segments = call.at.ids, call.at.order, call.at.starts, call.plan.rows, call.plan.groups
    for segment in range(segments + 1):
        starts[segment] = 0
    for spare in range(rows, rows + ROWS_AHEAD):
        order[spare] = 0
    for row in range(rows):
        starts[int(ids[row])] += 1
    for segment in range(segments):
        starts[segment + 1] += starts[segment]
    # Each entry is now its segment's end, and moves down to its start as the rows go in.
    for row in range(rows - 1, -1, -1):
        segment = int(ids[row])
        starts[segment] -= 1
        order[int(starts[segment])] = row
