"""Where the weight gradients go. No other action needs them, so they can fill idle time."""

from collections import deque
from collections.abc import Mapping, Sequence
from heapq import heappop, heappush

from autostrategy.schedule.action import STEP, Action
from autostrategy.schedule.orders import Orders


def weights_after(orders: Orders, lags: Sequence[int]) -> Orders:
    """On rank r, run each weight action `lags[r]` backwards after its own."""
    result: Orders = []
    for order, lag in zip(orders, lags):
        actions = []
        owed: deque[Action] = deque()
        for action in order:
            actions.append(action)
            if action.kind == "backward":
                owed.append(Action("weight", action.chunk, action.micro))
                if len(owed) > lag:
                    actions.append(owed.popleft())
        result.append(actions + list(owed))
    return result


def weights_in_gaps(orders: Orders, chunks: int, ticks: Mapping[str, int], limit: int) -> Orders:
    """Put off each weight action until its rank would idle, or would hold more than `limit`."""
    stages = len(orders)
    todo = [deque(order) for order in orders]
    owed: list[deque[Action]] = [deque() for _ in orders]
    result: Orders = [[] for _ in orders]
    alive = [0] * stages
    free_at = [0] * stages
    ready_at: dict[tuple[str, int, int], int] = {}
    wakeups = [(0, rank) for rank in range(stages)]
    while wakeups:
        now, rank = heappop(wakeups)
        if now < free_at[rank] or not todo[rank]:
            continue
        kind, chunk, micro, _ = todo[rank][0]
        is_source = not 0 <= chunk - STEP[kind] < chunks
        ready = is_source or ready_at.get((kind, chunk, micro), now + 1) <= now
        if ready and (kind == "backward" or alive[rank] < limit):
            action = todo[rank].popleft()
            ready_at[kind, chunk + STEP[kind], micro] = now + ticks[kind]
            heappush(wakeups, (now + ticks[kind], (rank + STEP[kind]) % stages))
            if kind == "forward":
                alive[rank] += 1
            else:
                owed[rank].append(Action("weight", chunk, micro))
        elif owed[rank]:
            action = owed[rank].popleft()
            alive[rank] -= 1
        else:
            continue
        result[rank].append(action)
        free_at[rank] = now + ticks[action.kind]
        heappush(wakeups, (free_at[rank], rank))
    assert not any(todo), "the compute order is cyclic or does not fit the limit"
    return [actions + list(rest) for actions, rest in zip(result, owed)]
