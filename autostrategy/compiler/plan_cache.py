"""The compiled plans, of which a request has one for each way that the model's Python has gone."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

import numpy as np

from autostrategy.compiler.plan import Plan
from autostrategy.graph import Graph
from autostrategy.graph.symbols import Binding

_PLANS_KEPT = 64
_MOST_BRANCHES = 8  # plans for one request and one state, before the branch between them becomes an eager region
_MOST_CHANGES = 4  # batches in a row that find a new state, before its readers do
_MOST_MOVES = 3  # of the weights, for branches that train different ones


def fits(graph: Graph, arrays: Sequence[np.ndarray] | None, binding: Binding | None = None) -> bool:
    assumes = graph.assumes
    return assumes is None or (not assumes.is_outdated and assumes.branches_hold(arrays, binding))


class PlanCache:
    def __init__(self, may_fall_back: bool, is_split: bool) -> None:
        """Where the model `is_split` over ranks, a new region could undo that, so changing state only compiles anew."""
        self._may_fall_back, self.is_split = may_fall_back, is_split
        self._plans: OrderedDict[Plan, Hashable] = OrderedDict()  # the last used is last
        self._by_key: dict[Hashable, list[Plan]] = {}
        self._changes: dict[Plan, list[object]] = {}  # to Python's state, which is looked at once for a batch
        self._changing = self._moves = 0
        self._has_changed = False

    def clear(self) -> None:
        self._plans.clear()
        self._by_key.clear()
        self._changes.clear()

    def next_batch(self) -> None:
        self._changing = self._changing + 1 if self._has_changed else 0
        self._has_changed = False
        self._changes.clear()

    def find(self, key: Hashable, arrays: Sequence[np.ndarray] | None) -> Plan | None:
        plans = self._by_key.get(key, [])
        for plan in [plan for plan in plans if plan.graph.assumes and plan.graph.assumes.is_outdated]:
            self._drop(plan)
        for plan in plans:
            if not self._changed(plan) and fits(plan.graph, arrays):
                self._plans.move_to_end(plan)
                plans.insert(0, plans.pop(plans.index(plan)))
                return plan
        if plans and self._may_fall_back:
            self._fall_back(plans)
        return None

    def is_current(self, plan: Plan) -> bool:
        """Whether the model's Python is as it was when the plan was compiled."""
        return not (plan.graph.assumes and plan.graph.assumes.is_outdated) and not self._changed(plan)

    def _changed(self, plan: Plan) -> list[object]:
        if plan not in self._changes:
            self._changes[plan] = plan.graph.assumes.changed() if plan.graph.assumes else []
        return self._changes[plan]

    def _fall_back(self, plans: Sequence[Plan]) -> None:
        current = [plan.graph.assumes for plan in plans if not self._changed(plan)]
        if len(current) >= _MOST_BRANCHES:
            current[0].give_up_branches(current[1:])
        elif not current:
            self._has_changed = True
            if self._changing + 1 >= _MOST_CHANGES and not self.is_split:
                plans[0].graph.assumes.give_up_state(self._changed(plans[0]))

    def note_other_weights(self, graph: Graph) -> None:
        """`graph` trains other weights than the plans so far, which makes the ranks place them all anew."""
        others = [plan.graph.assumes for plan in self._plans if plan.graph.assumes and plan.graph.assumes.guards]
        self._moves += bool(others)
        if self._moves >= _MOST_MOVES and self._may_fall_back and graph.assumes:
            self._moves = 0
            graph.assumes.give_up_branches(others)

    def add(self, key: Hashable, plan: Plan) -> Plan:
        self._plans[plan] = key
        self._by_key.setdefault(key, []).insert(0, plan)
        if len(self._plans) > _PLANS_KEPT:
            self._drop(next(iter(self._plans)))
        return plan

    def _drop(self, plan: Plan) -> None:
        key = self._plans.pop(plan)
        self._by_key[key].remove(plan)
        if not self._by_key[key]:
            del self._by_key[key]
