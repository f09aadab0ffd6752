"""What traces and runs have shown about a model: which branches to assume, and which calls must run eagerly.

Each lesson gives up a little of the graph, and the last rung, where the whole model is one region, always holds.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from autostrategy.backend.capture.breaks import ROOT, Stack, site_of
from autostrategy.backend.capture.region_sizes import SeenSizes

_MISSES = 3  # of one guard, within so many batches of each other, make it a region
_PATIENCE = 50
KEEPS_FAILING = "which way it goes depends on a tensor, and keeps changing"


class View(Enum):
    """How a trace's samples relate to the batch."""

    OWN = auto()  # they are all that the model's Python is to see
    WHOLE = auto()  # they stand for a whole batch, of which a rank may have only a part
    APART = auto()  # they are one rank's, and the other ranks have theirs


class Cause(NamedTuple):
    line: str
    text: str

    def __str__(self) -> str:
        return f"{self.line or 'the model'}: {self.text}"


class Miss(NamedTuple):
    """An assumption that a run has found wrong, in values that JSON can carry between ranks.

    branch: guard `key` had the value `detail`. batch: the same, where the batch alone decides that.
    size: the dimensions `detail` vary. gradient: result `key` has one.
    write: input `key` is written. call: the layers `detail` were not called as traced. weight: a region read one that
    it was not given. result: a region returned other Python values.
    """

    kind: str
    line: str
    sites: Sequence[str]  # innermost first
    key: str = ""
    detail: Any = None


class Ladder:
    def __init__(self, spreads_experts: bool = False) -> None:
        self.spreads_experts = spreads_experts
        self.skipping: dict[str, frozenset[str]] = {}  # lines that only skip idle experts, with the weights of those
        self.no_experts: set[tuple[str, str]] = set()  # a region's site, and a list of layers that it calls in turn
        self.idle_line = ""  # at which the trace that is being made finds every expert idle
        self.regions: dict[str, Cause] = {}  # by site
        self.opaque: set[str] = set()  # regions that call no compiled layer, and get every weight within reach
        self.eager_layers: set[str] = set()  # paths of layers that a region calls as they are
        self.inherited: set[tuple[str, str]] = set()  # a region's site, and a name that its callers set for it
        self.open_dims: set[tuple[str, int]] = set()
        self.with_gradient: set[str] = set()
        self.written: set[str] = set()
        self.assumed: dict[str, Any] = {}  # the values of guards that depend on more than the batch
        self.view = View.OWN  # of the trace that is being made
        self.per_sample: dict[str, bool] = {}  # by site, whether a region treats each sample by itself
        self.judged: set[str] = set()  # for good, and not only on blank examples
        self.with_batch_norm: set[str] = set()
        self.nonlinear: set[str] = set()  # regions whose backward pass must get the complete gradient
        self.gathering_line = ""  # where the model calls all_gather
        self.seen_sizes = SeenSizes()
        self.codes: dict[str, CodeType] = {}
        self.version = 0  # graphs of an earlier one are outdated
        self._functions: dict[str, dict[int, FunctionType]] = {}
        self._misses: Counter[str] = Counter()
        self._last_miss: dict[str, int] = {}

    def functions(self) -> list[tuple[str, FunctionType]]:
        """Those whose calls are regions."""
        return [(site, each) for site in self.regions for each in self._functions.get(site, {}).values()]

    def can_intercept(self, site: str) -> bool:
        return site in self._functions

    def meet(self, functions: Iterable[FunctionType]) -> None:
        """A frame knows only its code, so a call can become a region only if its function is among these."""
        for function in functions:
            self._functions.setdefault(site_of(function.__code__), {})[id(function)] = function

    def widen(self, sites: Iterable[str], cause: Cause) -> bool:
        """Make a region of the first call that is none yet. Returns False if the last rung has been reached."""
        self.version += 1
        for site in (*sites, ROOT):
            if site not in self.regions:
                self.regions[site] = cause
                return True
        return self.close(ROOT)

    def close(self, site: str) -> bool:
        """Make a region opaque, unless it is already."""
        self.version += 1
        is_new = site not in self.opaque
        self.opaque.add(site)
        return is_new

    def keep_eager(self, paths: Iterable[str]) -> None:
        self.version += 1
        self.eager_layers.update(paths)

    def open(self, dims: Iterable[tuple[str, int]]) -> None:
        if new := set(dims) - self.open_dims:
            self.version += 1
            self.open_dims |= new

    def learn(self, misses: Sequence[Miss], batch: int, may_widen: bool) -> None:
        """Every rank is given the same `misses`. `batch` counts the batches so far."""
        for miss in {(miss.kind, miss.key, miss.sites[0], str(miss.detail)): miss for miss in misses}.values():
            site = miss.sites[0]
            if miss.kind in ("branch", "batch"):
                self.assumed[miss.key] = miss.detail
                # Each answer of the batch gets a plan. Only parts of one batch that disagree cannot.
                if miss.kind == "batch" and self._last_miss.get(miss.key) != batch:
                    self._last_miss[miss.key] = batch
                    continue
                if self._counted(miss.line, batch) >= _MISSES and may_widen:
                    self._misses[miss.line] = 0
                    self.widen(miss.sites, Cause(miss.line, KEEPS_FAILING))
                continue
            self.version += 1
            if miss.kind == "size":
                self.open_dims.update((key, dim) for key, dim in miss.detail)
            elif miss.kind == "gradient":
                self.with_gradient.add(miss.key)
            elif miss.kind == "write":
                self.written.add(miss.key)
            elif miss.kind == "call" and self._counted(site, batch) < _MISSES:
                self.keep_eager(miss.detail)
            elif miss.kind == "result" or not self.close(site):
                self.widen(miss.sites[1:], self.regions.get(site) or Cause(miss.line, "its results vary"))

    def _counted(self, key: str, batch: int) -> int:
        if batch - self._last_miss.get(key, batch) > _PATIENCE:
            self._misses[key] = 0
        self._last_miss[key] = batch
        self._misses[key] += 1
        return self._misses[key]

    def _sets(self) -> list[set[Any]]:
        traced = [self.opaque, self.eager_layers, self.open_dims, self.with_gradient, self.written]
        return [*traced, self.with_batch_norm, self.nonlinear]  # type: ignore[list-item]

    def shared(self) -> list[Any]:
        """What ranks that trace a whole batch on different examples must agree on, as JSON values."""
        return [
            self.regions,
            self.assumed,
            self.per_sample,
            self.gathering_line,
            *(sorted(each) for each in self._sets()),
        ]

    def merge(self, ranks: Sequence[Sequence[Any]]) -> bool:
        """Take up what every rank has `shared`. Returns whether they differed."""
        if all(rank == ranks[0] for rank in ranks):
            return False
        self.version += 1
        for regions, assumed, per_sample, line, *lists in reversed(ranks):
            self.regions |= {site: Cause(*cause) for site, cause in regions.items()}
            self.assumed |= assumed
            self.per_sample |= {site: holds and self.per_sample.get(site, True) for site, holds in per_sample.items()}
            self.gathering_line = line or self.gathering_line
            for own, theirs in zip(self._sets(), lists):
                own.update(tuple(item) if isinstance(item, list) else item for item in theirs)
        return True

    def reconcile(self, regions: Sequence[dict[str, Any]], guards: Sequence[dict[str, Any]]) -> bool:
        """Ranks or micro-batches have plans that cannot run together. Takes each one's `regions` and `guards`."""
        everyones = {site: Cause(*cause) for each in regions for site, cause in each.items()}
        if any(each.keys() != everyones.keys() for each in regions):
            self.regions |= everyones
            self.version += 1
            return True
        stacks = {key: Stack(*stack) for each in guards for key, (_, stack) in each.items()}
        differing = [key for key in stacks if len({each[key][0] for each in guards if key in each}) > 1]
        for stack in {tuple(stacks[key].sites[:1]): stacks[key] for key in differing or stacks}.values():
            self.widen(stack.sites, Cause(stack.line, "parts of the batch take branches that use other weights"))
        if stacks or [site for site in everyones if self.close(site)]:
            return True
        if not self.with_gradient.issuperset(everyones):
            self.with_gradient.update(everyones)
            return True
        return self.widen((), Cause("", "parts of the batch use other weights"))
