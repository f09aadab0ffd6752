"""The strategies that keep what the user has set."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from math import ceil, isqrt
from typing import Any

from autostrategy import limits
from autostrategy.compiler.settings import TUNED, mesh_for
from autostrategy.cost.cluster import Cluster
from autostrategy.errors import StrategyError
from autostrategy.graph import Mesh
from autostrategy.graph.mesh import CONTEXT, EXPERT
from autostrategy.strategy import Strategy
from autostrategy.strategy.tree import nested

SWAP_FOLDER = "autostrategy-swap"
_ASKING = ("auto_mode", "planner.memory", *TUNED)
_WIDEST_MP = 8  # it sums activations in every block, so it does not pay beyond one host
_SHORTEST_PART = 4096  # tokens on a cp rank. Shorter sequences are better spread by dp and mp.
_VIRTUAL = (2, 3, 4, 6)
_SCHEDULE_FIELDS = ("pipeline.accumulate_steps", "pipeline.micro_batch_size")
VOCABULARY = ("mp_optimization.replace_with_c_embedding", "mp_optimization.replace_with_parallel_cross_entropy")


@dataclass(frozen=True)
class Layout:
    """All that is searched, but for recompute."""

    mesh: Mesh
    stage: int  # of sharding, or 0
    degree: int
    mode: str
    virtual: int
    merges: int
    steps: int
    optimizer_in: str  # an offload device
    params_in: str

    @property
    def micro_batches(self) -> int:
        return self.merges * self.steps

    @property
    def copies(self) -> int:
        """The ranks that have the same weights."""
        return self.mesh[self.mesh.copies]

    @property
    def is_offloaded(self) -> bool:
        return (self.optimizer_in, self.params_in) != ("none", "none")

    @property
    def chunks(self) -> int:
        return self.mesh.pp * self.virtual

    def is_within_limits(self, share: int) -> bool:
        count = min(self.micro_batches, share)
        return (
            count <= limits.MICRO_BATCHES.most
            and count * self.mesh.dp <= limits.ALL_MICRO_BATCHES.most
            and count * self.chunks <= limits.FORWARD_PASSES.most
        )


@dataclass(frozen=True)
class Model:
    """What the search must know of the model and its batch."""

    samples: int
    blocks: int
    dp: frozenset[int] | None = None  # the only sizes that leave the result as it is
    splits: bool = True  # whether micro-batches do
    experts: tuple[int, ...] = (1,)  # the ep sizes that are worth compiling
    length: int = 0  # of the longest sequence that an attention reads


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def completed(given: Strategy, chosen: Mapping[str, Any]) -> Strategy:
    """`given` with the `chosen` fields, and with nothing left for the planner or tuning to choose."""
    strategy, default = Strategy(given), Strategy().assigned(defaults=True)
    asking = [field for field in given.changed() if field in _ASKING or field.startswith("tuning.")]
    strategy.from_dict(nested({field: default[field] for field in asking} | dict(chosen)))
    return strategy


class Space:
    def __init__(self, strategy: Strategy, cluster: Cluster) -> None:
        self.given, self._cluster = strategy, cluster
        sharding, self.fixed = strategy.sharding, strategy.assigned()
        is_tuned = strategy.tuning.enable
        tunes_stage = is_tuned and (sharding.enable_tuning or bool(sharding.tuning_range))
        tunes_recompute = is_tuned and strategy.recompute.enable_tuning
        if strategy.auto_mode == "semi" and (tunes_stage or tunes_recompute):
            self._fix_the_rest()
        self._stages = (tunes_stage and sharding.tuning_range) or [0, 1, 2, 3]
        if tunes_stage:
            self._free("sharding.enable", "sharding.stage")
        if tunes_recompute:
            self._free("recompute.enable", "recompute.no_recompute_segments")
        self._tunes_recompute = tunes_recompute
        self.splits_vocabulary = False

    def _fix_the_rest(self) -> None:
        """Only what has enable_tuning varies, as in Paddle."""
        given = self.given
        pp = given.mesh.pp or given.pipeline.pp_degree
        values = given.assigned(defaults=True)
        mesh = ("mesh.mp", "mesh.sp", "mesh.cp", "mesh.ep")
        kept = (*mesh, "sharding.enable", "sharding.degree", "recompute.enable", "gradient_merge.enable")
        pipeline = ("pipeline.schedule_mode", "pipeline.vpp_degree") if pp > 1 else ("pipeline.enable",)
        counted = () if "pipeline.micro_batch_size" in self.fixed or pp == 1 else ("pipeline.accumulate_steps",)
        devices = ("offload.param.device", "offload.optimizer.device")
        stage = ("sharding.stage",) if given.sharding.enable else ()
        self.fixed |= {field: values[field] for field in (*kept, *pipeline, *counted, *devices, *stage, *EXTRAS)}
        self.fixed["mesh.pp"] = pp

    def _free(self, *fields: str) -> None:
        self.fixed = {field: value for field, value in self.fixed.items() if field not in fields}

    def _options(self, field: str, *options: Any) -> tuple[Any, ...]:
        return options if self.fixed.get(field) is None else (self.fixed[field],)

    @property
    def recompute(self) -> bool | None:
        """None where the search decides."""
        if any(field.startswith("activation_checkpointing.") for field in self.given.changed()):
            return None if self._tunes_recompute else True
        is_exempting = "recompute.no_recompute_segments" in self.fixed
        return self.fixed.get("recompute.enable", is_exempting or None)

    def meshes(self, world_size: int, model: Model, is_desperate: bool = False) -> list[Mesh]:
        fixed, sizes = self.fixed, divisors(world_size)
        pp = fixed.get("mesh.pp") or fixed.get("pipeline.pp_degree") or (fixed.get("pipeline.enable") is False or None)
        parts = [size for size in sizes if size == 1 or size * (2 if is_desperate else _SHORTEST_PART) <= model.length]
        found = [
            Mesh(dp=dp, pp=int(pp), mp=mp, cp=cp, ep=ep, sp=sp)
            for mp, cp, pp in product(
                self._options("mesh.mp", *sizes), self._options("mesh.cp", *parts), [pp] if pp else sizes
            )
            for dp, left in [divmod(world_size, mp * cp * pp)]
            if not left and fixed.get("mesh.dp") in (None, dp)
            for ep in self._options("mesh.ep", *model.experts)
            if dp % ep == 0
            for sp in self._options("mesh.sp", *(False, True)[: 1 + (mp > 1)])
        ]
        if not found:
            mesh_for(self.given, world_size)
            raise StrategyError(f"no mesh of {world_size} ranks has the sizes that are set; change them, or the ranks")
        if model.dp and fixed.get("mesh.dp") is None:
            found = [mesh for mesh in found if mesh.dp in model.dp] or found
        widest = 4 * _WIDEST_MP if is_desperate else min(self._cluster.devices, _WIDEST_MP)
        for is_sensible in (
            lambda mesh: mesh.mp <= widest,
            lambda mesh: mesh.pp <= max(model.blocks, 2),
            lambda mesh: mesh.dp <= model.samples or not self.given.split_data,
        ):
            found = list(filter(is_sensible, found)) or found
        return found

    def share(self, mesh: Mesh, model: Model) -> int:
        return ceil(model.samples / mesh.dp) if self.given.split_data else model.samples

    def layouts(self, mesh: Mesh, model: Model) -> Iterator[Layout]:
        for state, schedule, counts in product(
            self._states(mesh), self._schedules(mesh, model), self._counts(mesh, model)
        ):
            layout = Layout(mesh, *state[:2], *schedule, *counts, *state[2:])
            if layout.is_within_limits(self.share(mesh, model)):
                yield layout

    def _is_pipelined(self, mesh: Mesh) -> bool:
        return mesh.pp > 1 or self.fixed.get("pipeline.enable", any(f in self.fixed for f in _SCHEDULE_FIELDS))

    def _states(self, mesh: Mesh) -> Iterator[tuple[int, int, str, str]]:
        """The sharding stage and degree, and where optimizer state and weights wait."""
        enable, stage = self.fixed.get("sharding.enable"), self.fixed.get("sharding.stage")
        stages = [0] if enable is False else [stage] if stage else [s for s in self._stages if s or not enable]
        in_host = self._cluster.devices // (mesh.mp * mesh.pp)
        copies = mesh[mesh.copies]
        degrees = {copies, *([in_host] if in_host > 1 and copies % in_host == 0 else [])}
        degrees = {min(degree, copies) for degree in self._options("sharding.degree", *degrees)}
        places = (self._places(name) for name in ("optimizer", "param"))
        for stage, optimizer, params in product(stages, *places):
            is_offloaded = (optimizer, params) != ("none", "none")
            if (optimizer != "none" and not stage) or (params != "none" and stage < 3):
                continue
            if params != "none" and optimizer == "none" and "offload.optimizer.device" not in self.fixed:
                continue
            if copies == 1 and not is_offloaded and stage != stages[0]:
                continue
            yield from ((stage, degree, optimizer, params) for degree in (sorted(degrees) if stage else [1]))

    def _places(self, name: str) -> tuple[str, ...]:
        has_files = self._cluster.device == "cpu" or self._swap_folder() != SWAP_FOLDER
        places = ["none", *["cpu"] * (self._cluster.device != "cpu"), *["nvme"] * has_files]
        return self._options(f"offload.{name}.device", *places)

    def _swap_folder(self) -> str:
        return self.given.offload.optimizer.nvme_path or self.given.offload.param.nvme_path or SWAP_FOLDER

    def _schedules(self, mesh: Mesh, model: Model) -> Iterator[tuple[str, int]]:
        # FThenB and Eager1F1B hold more than 1F1B, and are never predicted to be faster.
        modes = ("1F1B", "ZBH1", "VPP", "ZBVPP") if mesh.pp > 1 else ("1F1B",)
        virtuals = [virtual for virtual in _VIRTUAL if mesh.pp * virtual <= model.blocks]
        asked = self.fixed.get("pipeline.schedule_mode", "")
        for mode in self._options("pipeline.schedule_mode", *modes):
            for virtual in self._options("pipeline.vpp_degree", 1, *(virtuals or [2] * ("VPP" in asked))):
                if ("VPP" in mode) == (virtual > 1) and (virtual == 1 or mesh.pp > 1):
                    yield mode, virtual

    def _counts(self, mesh: Mesh, model: Model) -> list[tuple[int, int]]:
        """The merge steps, and the pipeline's micro-batches in each."""
        fixed, share = self.fixed, self.share(mesh, model)
        # Where the steps are summed, their number changes the result.
        is_summing = not self.given.gradient_merge.avg
        is_merging = fixed.get("gradient_merge.enable", not is_summing)
        merges = fixed.get("gradient_merge.k_steps") if is_merging else 1

        def counts(samples: int) -> list[int]:
            halved = {ceil(samples / 2**power) for power in range(samples.bit_length())}
            return sorted({*divisors(samples), *halved}) if model.splits else [1]

        if not self._is_pipelined(mesh):
            return [(each, 1) for each in ([merges or 1] if merges or is_summing else counts(share))]
        share = ceil(share / (merges or 1))
        steps, size = (fixed.get(field) for field in _SCHEDULE_FIELDS)
        if size and (steps is None or (steps == 1 and size > 1)):
            steps = ceil(share / size)
        return [(merges or 1, each) for each in ([steps] if steps else counts(share))]

    def fields(self, layout: Layout, exempt: list[int] | None) -> dict[str, Any]:
        """What to add to the user's fields. `exempt` are the segments that keep all, or None without recompute."""
        mesh, overlaps = layout.mesh, self._cluster.device != "cpu"
        found: dict[str, Any] = {"mesh.dp": mesh.dp, "mesh.mp": mesh.mp, "mesh.pp": mesh.pp}
        found |= {"mesh.sp": mesh.sp} if mesh.mp > 1 else {}
        found |= {f"mesh.{axis}": mesh[axis] for axis in (CONTEXT, EXPERT) if mesh[axis] > 1}
        found["sharding.enable"] = layout.stage > 0
        if layout.stage:
            found |= {"sharding.stage": layout.stage, "sharding.degree": layout.degree}
        if self._is_pipelined(mesh):
            found |= {"pipeline.enable": True, "pipeline.accumulate_steps": layout.steps}
        if mesh.pp > 1:
            found["pipeline.schedule_mode"] = layout.mode
            found |= {"pipeline.vpp_degree": layout.virtual} if layout.virtual > 1 else {}
        if layout.merges > 1:
            found |= {"gradient_merge.enable": True, "gradient_merge.k_steps": layout.merges}
        found["recompute.enable"] = exempt is not None
        if exempt or self.given.recompute.no_recompute_segments:
            found["recompute.no_recompute_segments"] = exempt or []
        for name, place in (("optimizer", layout.optimizer_in), ("param", layout.params_in)):
            found |= {f"offload.{name}.device": place} if place != "none" else {}
            found |= {f"offload.{name}.nvme_path": self._swap_folder()} if place == "nvme" else {}
        found |= {field: True for field, applies in _EXTRAS.items() if applies(layout, overlaps)}
        found |= dict.fromkeys(VOCABULARY if mesh.mp > 1 and self.splits_vocabulary else (), True)
        return {field: value for field, value in found.items() if self.fixed.get(field) is None}


# Settings that give the same result and cost nothing, by where they apply.
_EXTRAS = {
    "fused_passes.enable": lambda layout, overlaps: True,
    "dp_optimization.enable": lambda layout, overlaps: layout.copies > 1 and not layout.stage,
    "sharding.enable_overlap": lambda layout, overlaps: overlaps and layout.stage and layout.copies > 1,
    "pipeline.enable_send_recv_overlap": lambda layout, overlaps: overlaps and layout.mesh.pp > 1,
    "mp_optimization.allreduce_matmul_grad_overlapping": lambda layout, overlaps: overlaps and layout.mesh.mp > 1,
}
EXTRAS = (*_EXTRAS, *VOCABULARY)
