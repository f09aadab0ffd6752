"""Placements as annotations. Tensors stay whole and ordinary until `to_static` compiles the model."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import paddle

from autostrategy.annotations import eager_loops
from autostrategy.annotations.mesh import ProcessMesh, ranks_mark
from autostrategy.annotations.roles import DATA, ROLES, data_mark
from autostrategy.backend import tensors
from autostrategy.backend.capture import marks
from autostrategy.backend.paddle_sharded import refuse_sharded
from autostrategy.errors import ModelError
from autostrategy.graph.annotation import MESH, SHARD, ShardSpec
from autostrategy.semi_auto.ranks import note


def as_mesh(mesh: Any, caller: str) -> ProcessMesh:
    """From ours or Paddle's."""
    if not all(hasattr(mesh, name) for name in ("process_ids", "shape", "dim_names")):
        advice = ", as a tensor's own process_mesh is None here" * (mesh is None)
        raise ModelError(f"dist.{caller} was given the mesh {mesh!r}; pass a dist.ProcessMesh{advice}")
    return ProcessMesh(None, mesh.dim_names, mesh.shape, mesh.process_ids)


def spec_on(mesh: ProcessMesh, names: Iterable[str | None]) -> ShardSpec:
    return ShardSpec(dict(zip(mesh.dim_names, mesh.shape)), mesh.process_ids, list(names))


def data_dim(mesh: ProcessMesh, dim: Any, caller: str) -> str:
    """The name of a dimension that is to divide the batch."""
    name = mesh.dim_names[dim] if type(dim) is int and -mesh.ndim <= dim < mesh.ndim else dim
    allowed = [each for each in mesh.dim_names if ROLES.get(each, "dp") in ("dp", "ep")]
    if name not in allowed:
        raise ModelError(
            f"dist.{caller}: {dim!r} is no data-parallel dimension of {mesh}; "
            + (f"choose one of {allowed}" if allowed else 'give the mesh one named "dp"')
        )
    return str(name)


def mark_data(weights: Iterable[Any], source: str, specs: Sequence[ShardSpec]) -> None:
    text = data_mark(specs)
    for weight in weights:
        marks.mark_weight(weight, DATA + source, text)


def annotation_of(tensor: Any) -> ShardSpec | None:
    text = marks.eager_marks(tensor).get(SHARD)
    return ShardSpec.decode(text) if text else None


def _is_parameter(tensor: Any) -> bool:
    return marks.is_parameter(tensor) or (isinstance(tensor, paddle.pir.Value) and tensor.persistable)


def _names(tensor: Any, mesh: ProcessMesh, placements: Any, caller: str) -> list[str | None]:
    """The mesh dimension that splits each axis. `Partial` says nothing, as the compiler chooses where to sum."""
    kinds = isinstance(placements, list | tuple) and all(
        isinstance(each, paddle.distributed.Placement) for each in placements
    )
    if not kinds or not all(each.is_replicated() for each in placements[mesh.ndim :]):
        raise ModelError(
            f"dist.{caller} was given the placements {placements!r}; list a Shard, Replicate or Partial for each of "
            f"the mesh's dimensions {mesh.dim_names}"
        )
    names: list[str | None] = [None] * len(tensor.shape)
    for name, size, placement in zip(mesh.dim_names, mesh.shape, placements):
        if placement.is_partial() and _is_parameter(tensor):
            note(f"dist.{caller}: Partial has no effect on a parameter, which is replicated along that dimension")
        if not placement.is_shard():
            continue
        if not -len(names) <= (axis := placement.get_dim()) < len(names):
            raise ModelError(f"dist.{caller}: {placement} does not fit the shape {list(tensor.shape)}; choose an axis")
        if placement.get_split_factor() != 1:
            note(f"dist.{caller}: split_factor has no effect: the compiler finds the sections of a fused weight itself")
        if size == 1:
            continue
        # The batch and the sequence are divided throughout the model, so an activation need not say so.
        rivals = [each for each in (names[axis], name) if each]
        kept = [each for each in rivals if _is_parameter(tensor) or ROLES.get(each) not in ("dp", "ep", "cp")]
        if len(kept) > 1:
            raise ModelError(
                f"dist.{caller}: axis {axis} is split over both {kept[0]!r} and {kept[1]!r}; split it over one, and "
                "divide weights over dp with dist.shard_optimizer and ShardingStage3"
            )
        names[axis] = (kept or rivals)[0]
    return names


def mark_variable(tensor: Any, mesh: ProcessMesh, names: Iterable[str | None]) -> None:
    marks.mark_weight(tensor, SHARD, spec_on(mesh, names).encode())
    marks.mark_weight(tensor, MESH, ranks_mark(mesh))
    if marks.is_parameter(tensor):
        eager_loops.watch_parameters([tensor])


def _placed_copy(tensor: Any, mesh: ProcessMesh, placements: Any, caller: str) -> Any:
    names = None if placements is None else _names(tensor, mesh, placements, caller)
    if not paddle.in_dynamic_mode():
        copy = marks.marked_copy(tensor, MESH, ranks_mark(mesh))
        if names is not None and (any(names) or not any(each.is_partial() for each in placements)):
            marks.marked_copy(copy, SHARD, spec_on(mesh, names).encode())
        return copy
    if eager_loops.is_engine_running():
        return tensor
    eager_loops.watch_data()
    copy = tensor.clone()
    mark_variable(copy, mesh, names or [None] * len(copy.shape))
    return copy


def shard_tensor(
    data: Any,
    mesh: Any,
    placements: Sequence[Any],
    dtype: Any = None,
    place: Any = None,
    stop_gradient: bool | None = None,
) -> Any:
    """Say how `data` lies on the mesh, with a placement for each dimension. A parameter is returned itself."""
    refuse_sharded(data, "the tensor of dist.shard_tensor")
    mesh = as_mesh(mesh, "shard_tensor")
    is_tensor = isinstance(data, paddle.Tensor | paddle.pir.Value)
    if place is not None and is_tensor:
        note("dist.shard_tensor: place has no effect on a tensor, which goes to the device of each rank that uses it")
    if _is_parameter(data):
        if dtype is not None and paddle.empty([0], dtype).dtype != data.dtype:
            raise ModelError(
                f"dist.shard_tensor cannot make a parameter of {tensors.dtype_name(data.dtype)} one of {dtype}; "
                "create it in that type, or set amp in the strategy"
            )
        mark_variable(result := data, mesh, _names(data, mesh, placements, "shard_tensor"))
    else:
        tensor = data if is_tensor else paddle.to_tensor(data, dtype, place)
        result = _placed_copy(tensor if dtype is None else tensor.astype(dtype), mesh, placements, "shard_tensor")
    if stop_gradient is not None and stop_gradient != result.stop_gradient:
        result.stop_gradient = stop_gradient
    return result


def reshard(dist_tensor: Any, mesh: Any, placements: Sequence[Any] | None) -> Any:
    """The same values in another placement, or on another pipeline stage.

    A tensor's own `placements` and `process_mesh` are None here, and passing them leaves that part as it is.
    """
    _check_tensor(dist_tensor, "reshard")
    if mesh is None and placements is None:
        return dist_tensor
    return _placed_copy(dist_tensor, as_mesh(mesh, "reshard"), placements, "reshard")


def dtensor_from_fn(fn: Callable[..., Any], mesh: Any, placements: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """`shard_tensor` of `fn(*args, **kwargs)`."""
    return shard_tensor(fn(*args, **kwargs), mesh, placements)


def unshard_dtensor(dist_tensor: Any) -> Any:
    """The whole tensor, which an annotated one is already: the compiler gathers it wherever an op needs that."""
    _check_tensor(dist_tensor, "unshard_dtensor")
    return dist_tensor


def _check_tensor(tensor: Any, caller: str) -> None:
    refuse_sharded(tensor, f"the tensor of dist.{caller}")
    if not isinstance(tensor, paddle.Tensor | paddle.pir.Value):
        raise ModelError(f"dist.{caller} was given a {type(tensor).__name__}; pass a tensor")


def replicate_the_rest(layer: Any, mesh: ProcessMesh) -> None:
    """The layer's own parameters that have no annotation. Every rank holds all buffers."""
    for name, parameter in layer.named_parameters(include_sublayers=False):
        refuse_sharded(parameter, f"the parameter {name}")
        if annotation_of(parameter) is None:
            mark_variable(parameter, mesh, [None] * len(parameter.shape))


def shard_layer(
    layer: Any,
    process_mesh: Any,
    shard_fn: Callable[[str, Any, Any], None] | None = None,
    input_fn: Callable[[Any, Any], Any] | None = None,
    output_fn: Callable[[Any, Any], Any] | None = None,
) -> Any:
    """Call `shard_fn(name, sublayer, mesh)` for each sublayer, and replicate the parameters that it leaves.

    `input_fn(inputs, mesh)` and `output_fn(outputs, mesh)` become hooks of the layer, which is returned.
    """
    mesh = as_mesh(process_mesh, "shard_layer")
    if not isinstance(layer, paddle.nn.Layer):
        raise ModelError(f"dist.shard_layer was given a {type(layer).__name__}; pass a paddle.nn.Layer")
    for name, sublayer in layer.named_sublayers(include_self=True):
        if shard_fn is not None:
            shard_fn(name, sublayer, process_mesh)
        replicate_the_rest(sublayer, mesh)

    def before(_: Any, inputs: Any) -> Any:
        result = input_fn and input_fn(inputs, process_mesh)
        return tuple(result) if isinstance(result, list) else result  # Paddle would pass a list as one argument

    if input_fn is not None:
        layer.register_forward_pre_hook(before)
    if output_fn is not None:
        layer.register_forward_post_hook(lambda _, inputs, outputs: output_fn(outputs, process_mesh))
    return layer
