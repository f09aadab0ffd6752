"""`dist.parallelize`: annotating a one-device model from a config."""

import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import paddle
from paddle.distributed import SplitPoint

from autostrategy.annotations.mesh import ProcessMesh
from autostrategy.annotations.roles import SEQUENCE_PARALLEL
from autostrategy.backend.capture import marks
from autostrategy.compiler.micro_batches import even
from autostrategy.errors import ModelError
from autostrategy.semi_auto import plans
from autostrategy.semi_auto.optimizer import STAGES, global_mesh, shard_optimizer
from autostrategy.semi_auto.placements import as_mesh, replicate_the_rest
from autostrategy.semi_auto.ranks import note
from autostrategy.strategy.tree import nearest

_KEYS = {
    "dp_config": ("sharding_level", "sharding_mesh_dim", "offload", "exclude_layer"),
    "mp_config": ("parallelize_plan",),
    "pp_config": ("split_spec", "global_spec"),
    "cp_config": ("parallelize_plan",),
}

Layers = Mapping[str, Any]  # the model and its sublayers by path, in the order in which they were added


def parallelize(
    model: Any, optimizer: Any = None, mesh: Any = None, config: Mapping[str, Any] | None = None
) -> tuple[Any, Any]:
    """Annotate `model` and `optimizer` by `dp_config`, `mp_config`, `pp_config` and `cp_config`, and return them."""
    if not isinstance(model, paddle.nn.Layer):
        raise ModelError(f"dist.parallelize was given a {type(model).__name__}; pass a paddle.nn.Layer")
    given = _checked(config or {}, "config", tuple(_KEYS))
    sections = {name: _checked(given.get(name) or {}, name, keys) for name, keys in _KEYS.items()}
    if all(section is None for section in given.values()):
        note("dist.parallelize has no effect without a dp_config, mp_config, pp_config or cp_config")
        return model, optimizer
    if mesh is None and global_mesh() is None:
        raise ModelError("dist.parallelize needs a mesh; pass one, or call dist.set_mesh first")
    whole = as_mesh(global_mesh() if mesh is None else mesh, "parallelize")
    layers = dict(model.named_sublayers(include_self=True))
    stage, meshes = _sharding(sections["dp_config"], whole), _meshes(layers, sections["pp_config"], whole)
    chosen = [item for name in ("mp_config", "cp_config") for item in _plans(layers, sections[name], whole)]
    if mesh is not None:
        paddle.distributed.set_mesh(mesh)
    for plan, path, parameter in plans.without_half_range(chosen):
        plans.apply(plan, layers[path], path, parameter, meshes[path])
    for path, layer in layers.items():
        replicate_the_rest(layer, meshes[path])
    if any(isinstance(plan, plans.SEQUENCE) for plan, *_ in chosen) and whole.get_dim_size("mp") > 1:
        for weight in model.parameters():
            marks.mark_weight(weight, SEQUENCE_PARALLEL, "")
    if optimizer is None and stage is not None:
        note("dist.parallelize: sharding_level has no effect without an optimizer; use dist.shard_optimizer for it")
    return model, None if optimizer is None else shard_optimizer(optimizer, stage)


def _checked(section: Any, name: str, keys: tuple[str, ...]) -> Mapping[str, Any]:
    if not isinstance(section, Mapping):
        raise ModelError(f"dist.parallelize: {name} is a {type(section).__name__}; pass a dict of {', '.join(keys)}")
    for key in (key for key in section if key not in keys):
        raise ModelError(f"dist.parallelize: {name} has the unknown key {key!r}; {_advice(key, keys)}")
    return section


def _advice(name: Any, known: Any) -> str:
    near = nearest(str(name), known)
    return f"did you mean {near[0]!r}?" if near else f"choose one of {', '.join(list(filter(None, known))[:8])}"


def _sharding(config: Mapping[str, Any], mesh: ProcessMesh) -> Any:
    if config.get("offload") or config.get("exclude_layer"):
        raise ModelError(
            "dist.parallelize: dp_config's offload and exclude_layer are not carried out, as in Paddle; remove them, "
            "and set offload in the strategy"
        )
    level = str(config.get("sharding_level") or 0)
    if level not in ("0", "1", "2", "3"):
        raise ModelError(f"dist.parallelize: sharding_level is {level}; choose 0, 1, 2 or 3")
    return None if level == "0" else STAGES[int(level)](config.get("sharding_mesh_dim", "dp"), mesh)


def _plans(layers: Layers, config: Mapping[str, Any], mesh: ProcessMesh) -> list[tuple[Any, str, str | None]]:
    """Each plan with the path of a layer that it is for, and the parameter if its key ends in one."""
    table, found = config.get("parallelize_plan") or {}, []
    if not isinstance(table, Mapping):
        raise ModelError("dist.parallelize: parallelize_plan must be a dict; map patterns of layers' names to plans")
    for key, given in table.items():
        head, _, last = str(key).rpartition(".")
        targets: list[tuple[str, str | None]] = []
        for path, layer in layers.items():
            if isinstance(getattr(layer, last, None), paddle.Tensor) and _matches(head, path):
                targets.append((path, last))
            elif path and _matches(key, path):
                targets.append((path, None))
        if not targets:
            note(f"dist.parallelize: the plan for {key!r} has no effect, as no layer matches; {_advice(key, layers)}")
        for plan in given if isinstance(given, list | tuple) else [given]:
            plans.check(plan, key, mesh)
            found += [(plan, *target) for target in targets]
    return found


def _matches(pattern: Any, path: str) -> bool:
    try:
        return pattern == path or re.fullmatch(pattern, path) is not None
    except (re.error, TypeError) as error:
        raise ModelError(
            f"dist.parallelize: {pattern!r} is no regular expression ({error}); write a layer's name, with .* for "
            "any part"
        ) from None


def _meshes(layers: Layers, config: Mapping[str, Any], mesh: ProcessMesh) -> dict[str, ProcessMesh]:
    """The ranks of each layer. The whole mesh leaves the stage to the compiler."""
    everywhere = _listed(config.get("global_spec"))
    for path in (path for path in everywhere if path not in layers):
        raise ModelError(f"dist.parallelize: global_spec names {path!r}, which is no layer; {_advice(path, layers)}")
    if not config.get("split_spec"):
        return dict.fromkeys(layers, mesh)
    if "pp" not in mesh.dim_names:
        raise ModelError(f"dist.parallelize: split_spec needs a dimension named 'pp'; add one to {mesh}")
    stages = [mesh.get_mesh_with_dim("pp", index) for index in range(mesh.get_dim_size("pp"))]
    paths = list(layers)
    starts = {_start(paths, *point) for point in _split_points(layers, config["split_spec"], len(stages))}
    if len(starts) != len(stages) - 1:
        raise ModelError(
            f"dist.parallelize: split_spec gives {len(starts) + 1} stages, but the mesh has {len(stages)}; name "
            f"{len(stages) - 1} split points"
        )
    indices = accumulate(int(index in starts) for index in range(len(paths)))
    return {
        path: mesh if not path or any(_is_within(path, each) for each in everywhere) else stages[index]
        for path, index in zip(paths, indices)
    }


def _listed(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _is_within(path: str, outer: str) -> bool:
    return f"{path}.".startswith(f"{outer}.")


def _split_points(layers: Layers, spec: Any, stages: int) -> list[tuple[str, Any]]:
    if isinstance(spec, Mapping):
        points = []
        for key, point in spec.items():
            matched = [path for path in layers if path and _matches(key, path)]
            if not matched:
                raise ModelError(f"dist.parallelize: split_spec's {key!r} matches no layer; {_advice(key, layers)}")
            if not isinstance(point, SplitPoint):
                raise ModelError(f"dist.parallelize: split_spec has {point!r} for {key!r}; pass a dist.SplitPoint")
            points += [(path, point) for path in matched]
        return points
    names = _listed(spec)
    items = [path for path in layers if any(_matches(rf"{name}\.\d+", path) for name in names)]
    lists = {path.rpartition(".")[0] for path in items}
    blocks = [path for path in layers if path in items or (path in names and path not in lists)]
    if len(blocks) < stages:
        raise ModelError(
            f"dist.parallelize: split_spec {spec!r} gives {len(blocks)} layers for {stages} stages; name the list of "
            "the model's blocks"
        )
    return [(blocks[count - 1], SplitPoint.END) for count in accumulate(even(len(blocks), stages)[:-1])]


def _start(paths: list[str], path: str, point: Any) -> int:
    """The index of the first layer of the stage that begins at a split point."""
    index = paths.index(path)
    if point is SplitPoint.END:
        index = next((at for at in range(index, len(paths)) if not _is_within(paths[at], path)), len(paths))
    if index == len(paths) or all(not each or _is_within(paths[index], each) for each in paths[:index]):
        raise ModelError(f"dist.parallelize: a split at {path} leaves a stage without layers; choose another layer")
    return index
