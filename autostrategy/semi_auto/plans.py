"""Paddle's plans for a layer, carried out as annotations. The plans themselves only hold their arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
from paddle import distributed as stock

from autostrategy.annotations.mesh import ProcessMesh
from autostrategy.backend.capture import marks
from autostrategy.errors import ModelError
from autostrategy.graph.annotation import SHARD
from autostrategy.semi_auto.placements import annotation_of, mark_variable, spec_on
from autostrategy.semi_auto.ranks import note

SEQUENCE = (
    stock.SequenceParallelBegin,
    stock.SequenceParallelEnd,
    stock.SequenceParallelEnable,
    stock.SequenceParallelDisable,
)
CONTEXT = (stock.PrepareContextParallel, stock.ContextParallel)
_SPLITS = (stock.ColWiseParallel, stock.RowWiseParallel)
_HOOKS = (stock.PrepareLayerInput, stock.PrepareLayerOutput)


def check(plan: Any, key: str, mesh: ProcessMesh) -> None:
    name = type(plan).__name__
    if not isinstance(plan, (*_SPLITS, *_HOOKS, *SEQUENCE, *CONTEXT)):
        raise ModelError(
            f"dist.parallelize: the plan for {key!r} is a {name}, which cannot be carried out; use ColWiseParallel, "
            "RowWiseParallel, PrepareLayerInput or PrepareLayerOutput, or a sequence or context parallel plan"
        )
    needed = ("sep", "cp") if isinstance(plan, CONTEXT) else () if isinstance(plan, _HOOKS) else ("mp",)
    if needed and not set(needed) & set(mesh.dim_names):
        raise ModelError(f"dist.parallelize: {name} needs a dimension named {needed[0]!r}; add one to {mesh}")


def without_half_range(chosen: list[tuple[Any, str, str | None]]) -> list[tuple[Any, str, str | None]]:
    """A range that lacks an end would leave the batch and the sequence swapped, and train another model."""
    ends = (stock.SequenceParallelBegin, stock.SequenceParallelEnd)
    others = [item for item in chosen if not isinstance(item[0], (*ends, stock.SequenceParallelDisable))]
    missing = [kind.__name__ for kind in ends if not any(isinstance(plan, kind) for plan, *_ in chosen)]
    if not missing or len(others) == len(chosen):
        return chosen
    note(
        f"dist.parallelize: no {missing[0]} matches a layer, so the other plans of that range have no effect, and "
        "mesh.sp chooses where the sequence is split"
    )
    return others


def apply(plan: Any, layer: Any, path: str, parameter: str | None, mesh: ProcessMesh) -> None:
    """To the layer at `path`, whose stage has the ranks of `mesh`, or only to one of its parameters."""
    before, after = partial(_before, layer), partial(_after, layer)
    if isinstance(plan, stock.ColWiseParallel):
        _split(layer, path, [parameter] if parameter else ["weight", "bias"], mesh, is_column=True)
        if plan.gather_output:
            after(partial(_annotated, mesh, None))
    elif isinstance(plan, stock.RowWiseParallel):
        _split(layer, path, [parameter if parameter not in (None, "bias") else "weight"], mesh, is_column=False)
        if not plan.is_input_parallel:
            before(partial(_annotated, mesh, -1))
    elif isinstance(plan, stock.PrepareLayerInput):
        layer.register_forward_pre_hook(plan.fn(process_mesh=mesh))
    elif isinstance(plan, stock.PrepareLayerOutput):
        layer.register_forward_post_hook(plan.fn(process_mesh=mesh))
    elif isinstance(plan, CONTEXT):
        note(
            "dist.parallelize: the layers and the backend of a context-parallel plan have no effect: mesh.cp splits "
            "the sequence through the whole model, and the compiler chooses what attention exchanges"
        )
    else:
        transposes = getattr(plan, "need_transpose", True)
        enter, leave = partial(_enter, mesh, path, transposes), partial(_leave, path, transposes)
        if isinstance(plan, stock.SequenceParallelEnable):
            before(enter)
            after(leave)
        if isinstance(plan, stock.SequenceParallelEnd | stock.SequenceParallelDisable):
            before(leave)
        if isinstance(plan, stock.SequenceParallelBegin | stock.SequenceParallelDisable):
            after(enter)


def _split(layer: Any, path: str, names: list[Any], mesh: ProcessMesh, is_column: bool) -> None:
    kind = "ColWiseParallel" if is_column else "RowWiseParallel"
    found = {name: tensor for name in names if isinstance(tensor := getattr(layer, name, None), paddle.Tensor)}
    if not found:
        note(f"dist.parallelize: {kind} has no effect on {path}, which has no {' or '.join(names)}")
    for name, tensor in found.items():
        if tensor.ndim not in ((1, 2) if is_column else (2,)):
            raise ModelError(
                f"dist.parallelize: {kind} splits matrices, but {path}.{name} has the shape {list(tensor.shape)}; "
                "annotate it with dist.shard_tensor"
            )
        axes = _over_mp(tensor, -1 if is_column else 0)
        earlier = annotation_of(tensor)
        if earlier is None:
            mark_variable(tensor, mesh, axes)
        elif earlier.names != axes:
            note(f"dist.parallelize: {kind} has no effect on {path}.{name}, which keeps its earlier placement")


def _over_mp(tensor: Any, axis: int | None) -> list[str | None]:
    names: list[str | None] = [None] * len(tensor.shape)
    if axis is not None:
        names[axis] = "mp"
    return names


def _annotated(mesh: ProcessMesh, axis: int | None, tensor: Any) -> Any:
    marks.marked_copy(tensor, SHARD, spec_on(mesh, _over_mp(tensor, axis)).encode())
    return tensor


def _swapped(path: str, tensor: Any) -> Any:
    if len(tensor.shape) != 3:
        raise ModelError(
            f"{path}: a sequence-parallel plan needs a batch, a sequence and a width, but gets the shape "
            f"{list(tensor.shape)}; give the plan to another layer, or set mesh.sp in the strategy instead"
        )
    return paddle.transpose(tensor, [1, 0, 2])


def _enter(mesh: ProcessMesh, path: str, transposes: bool, tensor: Any) -> Any:
    """As in Paddle the sequence comes first within the range, since a model may be written for that."""
    return _annotated(mesh, 0, _swapped(path, tensor) if transposes else tensor)


def _leave(path: str, transposes: bool, tensor: Any) -> Any:
    """The compiler gathers the sequence for the ops that need it whole, and fuses that with their gradients' sum."""
    return _swapped(path, tensor) if transposes else tensor


def _first_changed(change: Callable[[Any], Any], items: Any) -> Any:
    return type(items)([change(items[0]), *items[1:]]) if type(items) in (tuple, list) else change(items)


def _before(layer: Any, change: Callable[[Any], Any]) -> None:
    def hook(layer: Any, inputs: tuple[Any, ...]) -> Any:
        if not inputs:
            raise ModelError(f"a plan changes the first input of {type(layer).__name__}; pass that one by position")
        return _first_changed(change, inputs)

    layer.register_forward_pre_hook(hook)


def _after(layer: Any, change: Callable[[Any], Any]) -> None:
    layer.register_forward_post_hook(lambda _, inputs, outputs: _first_changed(change, outputs))
