"""Finding the fastest strategy that fits: estimate all layouts, and compile the most promising.

Each compiled layout corrects the estimates of its like, so the search moves on from those that disappoint.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from math import ceil, inf
from typing import Any, NamedTuple

from autostrategy import limits
from autostrategy.backend import modes
from autostrategy.errors import ModelError, StrategyError
from autostrategy.graph import Mesh
from autostrategy.planner.analytic import AnalyticEstimate, Line
from autostrategy.planner.candidates import Candidate, Problem
from autostrategy.planner.model_summary import ModelSummary
from autostrategy.planner.space import EXTRAS, VOCABULARY, Layout, Space, completed
from autostrategy.strategy import Strategy
from autostrategy.strategy.tree import nested
from autostrategy.utils.garbage_collection import collector_paused
from autostrategy.utils.sizes import read_bytes, show_bytes

MARGIN = 1.03  # measured peaks lie up to this far above the predicted ones
_DEVICE_SHARE = 0.9
# Counts rather than a clock limit the search, so that it always gives the same answer.
_OPS_TO_COMPILE, _FEWEST_TRIALS, _MOST_TRIALS, _MOST_REFUSALS = 16_000, 10, 28, 12
_HOPELESS = 1.25  # times the best time
_CURIOSITY = 0.015  # each trial of a mesh makes its next one look this much slower


class _Trial(NamedTuple):
    layout: Layout
    redone: int
    candidate: Candidate
    time_ratio: float  # to the estimate's
    memory_ratio: float


class _Offer(NamedTuple):
    seconds: float
    nbytes: float
    layout: Layout
    redone: int  # the recomputed segments of each chunk


class Search:
    def __init__(self, problem: Problem, strategy: Strategy, world_size: int) -> None:
        if problem.optimizer is None:
            raise ModelError("the planner chooses how to train, and needs an optimizer; pass one to auto.Engine")
        self.problem, self.world_size, cluster = problem, world_size, problem.cost_model.cluster
        self.space, asked = Space(strategy, cluster), strategy.planner.memory
        self.limit = read_bytes(asked) if asked else int(cluster.memory * _DEVICE_SHARE)
        self.considered = 0
        with modes.eager():
            self._summary = summary = ModelSummary(problem, strategy, world_size)
        self._model, self.notes, self.space.splits_vocabulary = summary.model, summary.notes, summary.has_vocabulary
        self._budget = min(max(_OPS_TO_COMPILE // summary.ops, _FEWEST_TRIALS), _MOST_TRIALS)
        self._estimates: dict[Mesh, AnalyticEstimate | None] = {}
        self._trials: dict[Mesh, list[_Trial]] = defaultdict(list)
        self._others: list[Candidate] = []
        self._lines: dict[Mesh, dict[Layout, Line]] = {}
        self._refusals: list[Exception] = []

    def fits(self, candidate: Candidate) -> bool:
        cluster = self.problem.cost_model.cluster
        in_host = candidate.host_bytes * min(cluster.devices, self.world_size) <= (cluster.host_memory or inf)
        return in_host and candidate.figures.peak_bytes * MARGIN <= self.limit

    @collector_paused()
    def run(self) -> list[Candidate]:
        """Every strategy that was compiled: those that fit first, by their time. Raises if none fits."""
        with modes.eager():
            meshes = self._estimate(self.world_size)
            self.considered = sum(line.segments + 1 for mesh in meshes for line in self._lines[mesh].values())
            self._explore(meshes)
            if not self._fitting():
                meshes = self._estimate(self.world_size, is_desperate=True)
                self._squeeze(meshes)
            if not self._fitting():
                raise self._refusal()
            self._polish()
            self._show_why_not(meshes)
        return sorted(self._candidates(), key=lambda candidate: (not self.fits(candidate), candidate.seconds))

    def _candidates(self) -> list[Candidate]:
        found = (*(trial.candidate for trials in self._trials.values() for trial in trials), *self._others)
        return [candidate for candidate in found if candidate.mesh.size == self.world_size]

    def _fitting(self) -> list[Candidate]:
        return sorted(filter(self.fits, self._candidates()), key=lambda candidate: candidate.seconds)

    def _estimate(self, world_size: int, is_desperate: bool = False) -> list[Mesh]:
        """The meshes that have layouts."""
        meshes = self.space.meshes(world_size, self._model, is_desperate)
        for mesh in (mesh for mesh in meshes if mesh not in self._lines):
            estimate, share = self._estimate_of(self._basis(mesh)), self.space.share(mesh, self._model)
            layouts = self.space.layouts(mesh, self._model)
            self._lines[mesh] = {layout: estimate.line(layout, share) for layout in layouts} if estimate else {}
        return [mesh for mesh in meshes if self._lines[mesh]]

    def _basis(self, mesh: Mesh) -> Mesh:
        """The mesh whose plan gives the estimates. The largest ep compiles fastest, and stands for the others."""
        ep = self._model.experts[-1] if mesh.ep > 1 else 1
        return Mesh(dp=ep, ep=ep, mp=mesh.mp, cp=mesh.cp, sp=mesh.sp)

    def _estimate_of(self, mesh: Mesh) -> AnalyticEstimate | None:
        if mesh not in self._estimates:
            # The user's other settings count, such as amp, but not those that need other ranks.
            left_out = ("auto_mode", "planner", "tuning", "mesh", "pipeline", "sharding", "offload", "gradient_merge")
            fields = {f: value for f, value in self.space.given.assigned().items() if f.split(".")[0] not in left_out}
            layout = Layout(mesh, 0, 1, "1F1B", 1, 1, 1, "none", "none")
            fields |= {f: value for f, value in self.space.fields(layout, []).items() if f in EXTRAS}
            fields |= {"mesh.mp": mesh.mp, "mesh.sp": mesh.sp, "recompute.enable": self.space.recompute is not False}
            fields |= {"mesh.cp": mesh.cp, "mesh.ep": mesh.ep}
            try:
                compiler = self._summary.unannotated.compiler(Strategy(nested(fields)), mesh.size, [])
                plan = compiler.plan(self._summary.request)
                self._estimates[mesh] = AnalyticEstimate(
                    plan, mesh, self._summary.request.samples, self.problem.cost_model
                )
            except (StrategyError, ModelError) as error:
                self._refusals.append(error)
                self._estimates[mesh] = None
        return self._estimates[mesh]

    def _offers(self, mesh: Mesh) -> Iterator[list[_Offer]]:
        """For each layout, its corrected figures with ever more recompute."""
        trials, asked = self._trials[mesh], self.space.recompute
        described = [(tuple(vars(trial.layout).values())[1:], trial) for trial in reversed(trials)]
        for layout, line in self._lines[mesh].items():
            time = memory = 1.0
            if trials:
                own = tuple(vars(layout).values())[1:]
                like = max(described, key=lambda pair: sum(a == b for a, b in zip(own, pair[0])))[1]
                time, memory = like.time_ratio, like.memory_ratio
            counts = range(line.segments + 1) if asked is None else [line.segments * asked]
            figures = ((count, *line.at(count)) for count in counts)
            yield [_Offer(seconds * time, nbytes * memory, layout, count) for count, seconds, nbytes in figures]

    def _is_new(self, offer: _Offer) -> bool:
        return all((trial.layout, trial.redone) != offer[2:] for trial in self._trials[offer.layout.mesh])

    def _fastest(self, mesh: Mesh) -> _Offer | None:
        tried = {(trial.layout, trial.redone): self.fits(trial.candidate) for trial in self._trials[mesh]}
        fits = (
            next((o for o in offers if tried.get(o[2:], o.nbytes * MARGIN <= self.limit)), None)
            for offers in self._offers(mesh)
        )
        least = list(filter(None, fits))
        # Offload only costs time, however little, so it is for making room.
        roomy = {_pacing(o.layout) for o in least if not o.layout.is_offloaded and not o.redone}
        new = (o for o in least if o[2:] not in tried and not (o.layout.is_offloaded and _pacing(o.layout) in roomy))
        return min(new, key=lambda offer: offer[:2], default=None)

    def _explore(self, meshes: list[Mesh]) -> None:
        offers = {mesh: self._fastest(mesh) for mesh in meshes}

        def promise(mesh: Mesh) -> float:
            offer, trials = offers[mesh], self._trials[mesh]
            hopeful = min((trial.time_ratio for each in self._trials.values() for trial in each), default=1.0)
            return inf if offer is None else offer.seconds * (1 + _CURIOSITY * len(trials) if trials else hopeful)

        while meshes and len(self._candidates()) < self._budget and len(self._refusals) < self._refusable(meshes):
            mesh, best = min(meshes, key=promise), self._fitting()
            if (offer := offers[mesh]) is None or (best and promise(mesh) > _HOPELESS * best[0].seconds):
                break
            self._try(offer)
            offers[mesh] = self._fastest(mesh)

    def _refusable(self, meshes: list[Mesh]) -> int:
        return _MOST_REFUSALS + 4 * len(meshes)

    def _try(self, offer: _Offer) -> Candidate | None:
        layout, lines = offer.layout, self._lines[offer.layout.mesh]
        share = self.space.share(layout.mesh, self._model)
        if not self._summary.traced(size := ceil(share / layout.micro_batches), layout.mesh.ep > 1):
            self._drop(layout.mesh, lambda other: ceil(share / other.micro_batches) == size)
            return None
        fields = self.space.fields(layout, self._exempt(layout, offer.redone))
        try:
            candidate = self._price(fields, layout.mesh.size)
        except (StrategyError, ModelError) as error:
            self._refusals.append(error)
            is_of_size = isinstance(error, ModelError) and layout.mesh.pp == 1
            self._drop(layout.mesh, lambda other: _kind(other, is_of_size) == _kind(layout, is_of_size))
            if not is_of_size and not self._trials[layout.mesh] and not self._compiles(layout, lines):
                self._lines[layout.mesh] = {}
            return None
        seconds, nbytes = lines[layout].at(offer.redone)
        ratios = candidate.seconds / seconds, candidate.figures.peak_bytes / nbytes
        self._trials[layout.mesh].append(_Trial(layout, offer.redone, candidate, *ratios))
        return candidate

    def _compiles(self, refused: Layout, layouts: Iterable[Layout]) -> bool:
        """Whether a mesh's plainest layout does. If not, the mesh is at fault, as when annotations name another."""
        alike = (layout for layout in layouts if layout.micro_batches == refused.micro_batches)
        plainest = min(alike, key=lambda layout: (layout.stage, layout.virtual, layout.is_offloaded))
        with suppress(StrategyError, ModelError):
            return plainest != refused and bool(self._price(self.space.fields(plainest, None), plainest.mesh.size))
        return False

    def _drop(self, mesh: Mesh, is_refused: Callable[[Layout], bool]) -> None:
        self._lines[mesh] = {layout: line for layout, line in self._lines[mesh].items() if not is_refused(layout)}

    def _price(self, fields: dict[str, Any], world_size: int) -> Candidate:
        gc.collect(0)  # the last plan; the collector is paused, as it would scan all traces again and again
        candidate = self.problem.price(completed(self.space.given, fields), world_size, fields)
        idle = [field for field in EXTRAS if field in fields and any(field in note for note in candidate.notes)]
        if not idle:
            return candidate
        fields = {field: value for field, value in fields.items() if field not in idle}
        notes = [note for note in candidate.notes if not any(field in note for field in idle)]
        return replace(candidate, strategy=completed(self.space.given, fields), chosen=fields, notes=notes)

    def _exempt(self, layout: Layout, redone: int) -> list[int] | None:
        """In each chunk the last segments keep their activations, as backward reads those first."""
        if self.space.recompute is not None or not redone:
            return [] if self.space.recompute else None
        estimate = self._estimates[self._basis(layout.mesh)]
        assert estimate is not None
        edges = [round(chunk * estimate.segments / layout.chunks) for chunk in range(layout.chunks + 1)]
        return [index for start, stop in pairwise(edges) for index in range(start + redone, stop)]

    def _smallest(self, meshes: list[Mesh]) -> _Offer | None:
        offers = (each[-1] for mesh in meshes for each in self._offers(mesh))
        return min(filter(self._is_new, offers), key=lambda offer: (offer.nbytes, offer.seconds), default=None)

    def _squeeze(self, meshes: list[Mesh]) -> None:
        """Try what takes the least memory, since an estimate can be too gloomy."""
        for _ in range(self._budget // 2):
            if (offer := self._smallest(meshes)) and (found := self._try(offer)) and self.fits(found):
                self._budget += len(self._candidates())
                self._explore(meshes)
                return

    def _polish(self) -> None:
        """Splitting the vocabulary saves memory and adds collectives, so try the best mp layout the other way too."""
        best = next((each for each in self._fitting() if each.mesh.mp > 1 and each.chosen), None)
        if best is not None and self.space.fixed.keys().isdisjoint(VOCABULARY):
            fields = {field: value for field, value in best.chosen.items() if field not in VOCABULARY}
            with suppress(StrategyError, ModelError):
                other = self._price(fields | dict.fromkeys(VOCABULARY * (fields == best.chosen), True), best.mesh.size)
                self._others += [other] * (other.chosen != best.chosen)

    def _show_why_not(self, meshes: list[Mesh]) -> None:
        """Add the strategies that the user would have thought of, where compiling is cheap."""
        if self._budget < _MOST_TRIALS and not self.space.given.tuning.enable:
            return
        for mesh in [mesh for mesh in meshes if not self._trials[mesh]][:3]:
            if offer := self._fastest(mesh) or self._smallest([mesh]):
                self._try(offer)
        if self.space.given.tuning.enable:
            self._vary(self._fitting()[0].mesh)
        if all(each.chosen for each in self._candidates()) and self.space.given.mesh.ep in self._model.experts:
            with suppress(StrategyError, ModelError):
                plain = self._price({}, self.world_size)
                if not self._model.dp or plain.mesh.dp in self._model.dp:
                    self._others.append(plain)

    def _vary(self, mesh: Mesh) -> None:
        """Tuning is there to doubt the predictions, so give it each stage, with recompute and without."""
        seen = {(trial.layout.stage, trial.redone > 0) for trial in self._trials[mesh]}
        for offer in sorted((each for offers in self._offers(mesh) for each in offers), key=lambda each: each[:2]):
            if (kind := (offer.layout.stage, offer.redone > 0)) not in seen and offer.nbytes * MARGIN <= self.limit:
                seen.add(kind)
                if offer.layout in self._lines[mesh]:
                    self._try(offer)

    def _refusal(self) -> Exception:
        if not self._candidates():
            if errors := [*self._refusals, *self._summary.failures.values()]:
                return errors[0]
            return StrategyError(f"no strategy on {self.world_size} ranks keeps all that is set; set fewer fields")
        least = min(candidate.figures.peak_bytes for candidate in self._candidates()) * MARGIN
        if least <= self.limit:
            host = show_bytes(self.problem.cost_model.cluster.host_memory)
            return StrategyError(f"what must be offloaded exceeds a host's {host}; set offload.optimizer.nvme_path")
        ranks = self._fewest_ranks()
        return StrategyError(
            f"no strategy fits {show_bytes(self.limit)} on {self.world_size} rank{'s' * (self.world_size > 1)}: "
            f"the least that would do is {_rounded_up(least)} a rank"
            + (f", or else {ranks} ranks" if ranks else ", and no larger number of ranks was found to help")
            + "; a smaller batch, amp, or fewer set fields may help too"
        )

    def _fewest_ranks(self) -> int | None:
        size, cost_model = self.world_size, self.problem.cost_model
        if cost_model.is_local and cost_model.cluster.device == "cpu" and not self.space.given.planner.memory:
            return None  # they would share the same memory
        larger = (times * size * 2**power // 2 for power in range(7) for times in (3, 4))
        for ranks in sorted({*range(size + 1, 9), *(n for n in larger if n <= limits.RANKS.most)} - {size}):
            with suppress(StrategyError):
                offer = self._smallest(self._estimate(ranks))
                is_near = offer is not None and offer.nbytes <= _HOPELESS * self.limit
                if offer and is_near and (found := self._try(offer)) and self.fits(found):
                    return ranks
        return None


def _pacing(layout: Layout) -> tuple[Any, ...]:
    return layout.mode, layout.virtual, layout.micro_batches, layout.copies > 1 and layout.stage


def _kind(layout: Layout, with_size: bool) -> tuple[Any, ...]:
    """What a refusal is likely to be about."""
    return layout.virtual, layout.stage > 0, layout.stage == 3, layout.optimizer_in, with_size and layout.micro_batches


def _rounded_up(nbytes: float) -> str:
    unit, name = next(
        ((1 << 10 * n, name) for n, name in ((3, "GiB"), (2, "MiB")) if nbytes >= 1 << 10 * n), (1024, "KiB")
    )
    return f"{ceil(10 * nbytes / unit) / 10:g}{name}"
