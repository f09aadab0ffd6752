"""No setting is dropped in silence: each takes effect, is reported as having none, or is refused."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

from autostrategy import limits
from autostrategy.compiler.pass_manager import fusion_notes, known_passes
from autostrategy.errors import StrategyError
from autostrategy.graph import Mesh
from autostrategy.graph.mesh import DATA, EXPERT, PIPELINE
from autostrategy.graph.name_patterns import within
from autostrategy.strategy import Strategy
from autostrategy.utils.terminal import Lines

# Sections that the compiler and the engine implement themselves. Passes declare the others.
_CORE = (
    "gradient_scale",
    "return_numpy",
    "split_data",
    "seed",
    "timeout",
    "eager_regions",
    "whole_batch_loss",
    "mesh.dp",
    "gradient_merge",
    "fused_passes",
    "passes",
    "dataset",
    "auto_mode",
    "planner",
    "tuning",
)

_ONE_THREAD = "each kind of traffic has one background thread"
_INERT = {
    "gradient_scale_using_allreduce_avg": "each micro-batch's loss is weighted already, so gradients are only summed",
    "use_cache": "compiled programs are always kept and used again",
    "all_ranks": "every rank compiles the whole graph; dry-run --rank shows any rank's part",
    "reinit": "training starts from the weights that the model holds",
    "dp_optimization.gradient_sync_after_accumulate": "gradients are always reduced once per update",
    "sharding.param_comm_stream_num": _ONE_THREAD,
    "sharding.grad_comm_stream_num": _ONE_THREAD,
    "sharding.enable_hierarchical_comm": "set sharding.degree to the ranks of one host to keep gathers within it",
    "sharding.release_gradients": "stages 2 and 3 always free a whole gradient once it is reduced",
    "sharding.enable_tensor_fusion": "weights and gradients always lie in flat buffers",
    "sharding.save_unbalanced_param": "a checkpoint loads under any layout",
}
TUNED = ("sharding.enable_tuning", "sharding.tuning_range", "recompute.enable_tuning")


def mesh_for(strategy: Strategy, world_size: int) -> Mesh:
    limits.check_world_size(world_size)
    config, pipeline = strategy.mesh, strategy.pipeline
    # Each other number in the section is the size of the axis of that name.
    sizes = {name: size for name, size in config if type(size) is int and name not in (DATA, EXPERT)}
    sizes.setdefault(PIPELINE, pipeline.pp_degree)
    replica = math.prod(sizes.values())
    mesh = Mesh(dp=config.dp or max(world_size // replica, 1), sp=config.sp, **sizes)
    if config.dp and world_size % mesh.size == 0 and (strategy.auto_mode == "full" or strategy.tuning.enable):
        # Until the planner has chosen, any axis that is not set may take the ranks that are left.
        left, assigned = world_size // mesh.size, strategy.assigned()
        if "mesh.mp" not in assigned:
            mesh = mesh.resized(mp=left)
        elif not config.pp and "pipeline.pp_degree" not in assigned:
            mesh = mesh.resized(pp=left)
    if mesh.size != world_size:
        needs = mesh.size if config.dp else f"a multiple of {replica}"
        raise StrategyError(
            f"mesh {mesh} needs {needs} ranks, but there {'is' if world_size == 1 else 'are'} {world_size}; "
            f"start {mesh.size} (--nproc_per_node, or a command's --nproc or --world-size) or change the mesh"
        )
    if mesh.dp % config.ep:
        raise StrategyError(
            f"{strategy.where('mesh.ep')}: {config.ep} does not divide the {mesh.dp} data-parallel "
            f"rank{'s' * (mesh.dp > 1)} of mesh {mesh}; start a multiple of {replica * config.ep} ranks, or lower it"
        )
    return mesh.resized(ep=config.ep)


def _switches(strategy: Strategy, field: str) -> Iterator[tuple[str, Any]]:
    """The fields above `field` that turn it on, with their values."""
    parts = field.split(".")
    for depth in range(1, len(parts)):
        section: Any = reduce(getattr, parts[:depth], strategy)
        for switch in ("enable", "enabled", "shared_parameters.enabled", "device"):
            value = reduce(lambda inner, name: getattr(inner, name, None), switch.split("."), section)
            if value is not None:
                yield ".".join([*parts[:depth], switch]), value


def audit(strategy: Strategy, mesh: Mesh) -> list[str]:
    """Notes on the settings that have no effect. Raises for those that nothing implements."""
    built = [*_CORE, *(section for cls in known_passes().values() for section in cls.sections)]
    changed = strategy.changed()
    implied = {
        "pipeline.enable": mesh.pp > 1,
        "recompute.enable": any(field.startswith("activation_checkpointing.") for field in changed),
    }
    notes, refused = list(fusion_notes(strategy)), []
    idle: dict[str, list[str]] = {}
    for field in changed:
        off = [name for name, value in _switches(strategy, field) if value in (False, "none")]
        off = [name for name in off if not implied.get(name)]
        if field in off:
            continue
        if field in TUNED:
            off = [] if strategy.tuning.enable else ["tuning.enable"]
        if off:
            idle.setdefault(off[0], []).append(field)
        elif field in _INERT:
            notes.append(f"{strategy.where(field)} has no effect: {_INERT[field]}")
        elif field == "planner.memory" and strategy.auto_mode != "full" and not strategy.tuning.enable:
            notes.append(f"{strategy.where(field)} has no effect: only auto_mode full, tuning and plan read it")
        elif not within(field, built):
            refused.append(f"{strategy.where(field)}: this version cannot compile this setting yet; remove it")
    if refused:
        raise StrategyError(Lines.of(refused))
    return notes + [f"{', '.join(fields)}: no effect, as {switch} is off" for switch, fields in idle.items()]
