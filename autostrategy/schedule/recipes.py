"""Each mode's action lists: a compute order, a place for the weight gradients, then the transfers."""

from autostrategy.schedule import orders
from autostrategy.schedule.orders import Orders
from autostrategy.schedule.simulator import simulate
from autostrategy.schedule.transfers import with_transfers
from autostrategy.schedule.weight_gradients import weights_after, weights_in_gaps

_JOINED = {"forward": 1, "backward": 2}
_SPLIT = {"forward": 1, "backward": 1, "weight": 1}
# Above this many chunk-micro-batches, comparing layouts would add seconds to the start of a job.
_COMPARE_UP_TO = 4096


def forward_only(stages: int, virtual: int, micro_batches: int) -> Orders:
    compute = orders.forward_then_backward(stages, virtual, micro_batches)
    forwards = [[action for action in order if action.kind == "forward"] for order in compute]
    return with_transfers(forwards, stages * virtual, {"forward": 1})


def forward_then_backward(stages: int, virtual: int, micro_batches: int, split: bool) -> Orders:
    return _plain(orders.forward_then_backward(stages, virtual, micro_batches), stages * virtual, split)


def one_forward_one_backward(stages: int, virtual: int, micro_batches: int, split: bool) -> Orders:
    return _plain(orders.one_forward_one_backward(stages, virtual, micro_batches), stages * virtual, split)


def interleaved(stages: int, virtual: int, micro_batches: int, split: bool) -> Orders:
    """Run in phases, so that blocking sends cost nothing at any ratio of backward to forward."""
    compute = orders.interleaved(stages, virtual, micro_batches)
    if split:
        # Every rank starts its weight gradients when the first does, so no rank idles through their phase.
        compute = weights_after(compute, range(stages))
    return with_transfers(compute, stages * virtual, _SPLIT if split else _JOINED, in_phases=True)


def zero_bubble(
    stages: int, virtual: int, micro_batches: int, runtimes: tuple[float, float, float], limit: int
) -> Orders:
    """The layout that is fastest with `runtimes` and blocking sends, among those that fit `limit`."""
    chunks = stages * virtual
    costs = dict(zip(_SPLIT, runtimes))
    # Whole numbers, so that actions which end together compare as equal.
    ticks = {kind: max(1, round(20 * cost / max(runtimes))) for kind, cost in costs.items()}

    def fill_gaps(guide: dict[str, int]) -> Orders:
        compute = orders.within_limit(stages, virtual, micro_batches, limit)
        return with_transfers(weights_in_gaps(compute, chunks, guide, limit), chunks, guide)

    if len(set(ticks.values())) == 1:
        return fill_gaps(_SPLIT)
    # With unequal costs, ranks that fill gaps drift out of step and wait a little in every round.
    # The fixed orders idle longer at the two ends but never in between. Long batches take the first layout.
    layouts = [lambda: fill_gaps(_SPLIT), lambda: fill_gaps(ticks)]
    if virtual == 1 and limit >= min(stages, micro_batches):
        layouts.insert(0, lambda: one_forward_one_backward(stages, virtual, micro_batches, split=True))
    elif limit >= orders.interleaved_peak(stages, virtual):
        layouts.insert(0, lambda: interleaved(stages, virtual, micro_batches, split=True))
    else:
        layouts.reverse()
    if chunks * micro_batches > _COMPARE_UP_TO:
        return layouts[0]()
    candidates = (layout() for layout in layouts)
    return min(candidates, key=lambda lists: simulate(lists, lambda a: costs.get(a.kind, 0.0)).length)


def _plain(compute: Orders, chunks: int, split: bool) -> Orders:
    if split:
        return with_transfers(weights_after(compute, [0] * len(compute)), chunks, _SPLIT)
    return with_transfers(compute, chunks, _JOINED)
