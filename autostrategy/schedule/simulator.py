"""Run action lists against a clock, to time them and to prove that they finish."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from autostrategy.errors import StrategyError
from autostrategy.schedule.action import Action
from autostrategy.utils.garbage_collection import collector_paused

# A send's matching receive, and the distance to the chunk that makes it.
_MATCH = {"send_forward": ("recv_forward", 1), "send_backward": ("recv_backward", -1)}
# The action that must come earlier on the same rank, for the same chunk and micro-batch.
_AFTER = {"backward": "forward", "weight": "backward", "send_forward": "forward", "send_backward": "backward"}
# The receive that brings an action's input, and the distance to the chunk that makes that input.
_INPUT = {"forward": ("recv_forward", -1), "backward": ("recv_backward", 1)}


class Span(NamedTuple):
    """When an action occupied its rank. Time spent waiting for a peer belongs to no span."""

    action: Action
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    """Each pipeline rank's spans, in the order of its actions."""

    spans: tuple[tuple[Span, ...], ...]

    @cached_property
    def length(self) -> float:
        return max((row[-1].end for row in self.spans if row), default=0.0)

    def bubble(self, rank: int) -> float:
        """The share of the whole length in which `rank` waits for other stages, or sends to or receives from them."""
        busy = sum(end - start for action, start, end in self.spans[rank] if action.peer is None)
        return max(0.0, 1 - busy / self.length) if self.length else 0.0


@collector_paused()
def simulate(actions: Sequence[Sequence[Action]], cost: Callable[[Action], float], blocking: bool = True) -> Timeline:
    """Time one list of actions per rank; raise StrategyError if they could not run to the end.

    A transfer takes the larger of its send's and its receive's cost. With `blocking` it starts when
    both ranks have reached it and occupies both. Without, the sender goes on at once, messages cross
    each directed link one at a time, and the receiver waits only for the arrival.
    """
    _check_dependencies(actions)
    spans: list[list[Span]] = [[] for _ in actions]
    clocks = [0.0] * len(actions)
    posted: defaultdict[tuple[int, int], deque[tuple[Action, float]]] = defaultdict(deque)
    link_free: defaultdict[tuple[int, int], float] = defaultdict(float)
    sending: set[int] = set()
    runnable = set(range(len(actions)))
    while runnable:
        rank = runnable.pop()
        if rank in sending:
            continue
        row, done, now = actions[rank], spans[rank], clocks[rank]
        for index in range(len(done), len(row)):
            kind, chunk, micro, peer = action = row[index]
            if peer is None:
                start = now
                now += cost(action)
            elif kind in _MATCH:
                posted[rank, peer].append((action, now))
                runnable.add(peer)
                if blocking:
                    sending.add(rank)
                    break
                start = now
            else:
                link = peer, rank
                if not posted[link]:
                    break
                send, sent_at = posted[link].popleft()
                if _MATCH[send.kind] != (kind, chunk - send.chunk) or send.micro != micro:
                    raise StrategyError(
                        f"the pipeline schedule deadlocks: rank {rank} waits for rank {peer} at {action}, "
                        f"but rank {peer}'s next message to it is {send}"
                    )
                duration = max(cost(send), cost(action))
                if blocking:
                    start = max(now, sent_at)
                    now = clocks[peer] = start + duration
                    spans[peer].append(Span(send, start, now))
                    sending.remove(peer)
                    runnable.add(peer)
                else:
                    link_free[link] = max(link_free[link], sent_at) + duration
                    start = now = max(now, link_free[link])
            done.append(Span(action, start, now))
        clocks[rank] = now

    stuck = {rank: row[len(spans[rank])] for rank, row in enumerate(actions) if len(spans[rank]) < len(row)}
    if stuck:
        waits = "; ".join(
            f"rank {rank} waits for rank {action.peer} at {action}"
            + ("" if action.peer in stuck else ", but that rank has finished")
            for rank, action in stuck.items()
        )
        raise StrategyError(f"the pipeline schedule deadlocks: {waits}")
    for (rank, peer), messages in posted.items():
        if messages:
            raise StrategyError(f"rank {peer} never receives rank {rank}'s {messages[0][0]}")
    return Timeline(tuple(map(tuple, spans)))


def _check_dependencies(actions: Sequence[Sequence[Action]]) -> None:
    """Whatever an action reads must have been computed or received earlier on its own rank."""
    owners = {action.chunk: rank for rank, row in enumerate(actions) for action in row}
    chunks = max(owners, default=-1) + 1
    for rank, row in enumerate(actions):
        seen: set[tuple[str, int, int]] = set()
        for action in row:
            kind, chunk, micro, peer = action
            if peer is not None and not 0 <= peer < len(actions):
                raise StrategyError(f"rank {rank} runs {action}, but there are {len(actions)} ranks")
            if kind in _AFTER and (_AFTER[kind], chunk, micro) not in seen:
                raise StrategyError(f"rank {rank} runs {action} before {Action(_AFTER[kind], chunk, micro)}")
            if kind in _INPUT:
                recv, step = _INPUT[kind]
                source = chunk + step
                if (recv, chunk, micro) not in seen and 0 <= source < chunks and (kind, source, micro) not in seen:
                    owner = f"rank {owners[source]}" if source in owners else "no rank"
                    raise StrategyError(
                        f"rank {rank} runs {action} without the result of "
                        f"{Action(kind, source, micro)}, which is on {owner}"
                    )
            seen.add((kind, chunk, micro))
