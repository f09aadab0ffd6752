"""Saying how a tensor is divided over a mesh, and on which ranks an op runs."""

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from autostrategy.annotations.mesh import ProcessMesh, ranks_mark, resolved
from autostrategy.backend.capture import marks
from autostrategy.errors import ModelError
from autostrategy.graph.annotation import MESH, SHARD, ShardSpec

Spec = Sequence[str | None] | None


def _is_tensor(item: Any) -> bool:
    return isinstance(item, paddle.Tensor | paddle.pir.Value)


def _is_variable(tensor: Any) -> bool:
    """An eager tensor can reach a graph only as a parameter or a buffer."""
    return isinstance(tensor, paddle.Tensor) or tensor.persistable


def _annotate(tensor: Any, mesh: ProcessMesh, spec: Spec, caller: str) -> None:
    if not _is_tensor(tensor):
        raise ModelError(f"auto.{caller} has a shard spec for a {type(tensor).__name__}; only tensors take one")
    names = [None] * len(tensor.shape) if spec is None else spec
    fits = isinstance(names, list | tuple) and len(names) == len(tensor.shape)
    used = [name for name in names if name is not None] if fits else []
    if not fits or any(name not in mesh.dim_names or used.count(name) > 1 for name in used):
        raise ModelError(
            f"auto.{caller}: the shard spec {spec!r} does not fit a tensor of shape {list(tensor.shape)}; list None "
            f"or a name among {mesh.dim_names} for each axis, and no name twice"
        )
    text = ShardSpec(dict(zip(mesh.dim_names, mesh.shape)), mesh.process_ids, list(names)).encode()
    (marks.mark_weight if _is_variable(tensor) else marks.marked_copy)(tensor, SHARD, text)


def shard_tensor(x: Any, process_mesh: ProcessMesh | None = None, shard_spec: Spec = None) -> Any:
    """Divide axis i of `x` over the mesh dimension `shard_spec[i]`; None keeps it whole. Returns `x` itself.

    `x` is a parameter, an input, or a result within forward. In a static script it may be given by name.
    """
    mesh = resolved(process_mesh, "shard_tensor")
    x = _named(x) if isinstance(x, str) else x
    _annotate(x, mesh, shard_spec, "shard_tensor")
    if _is_variable(x):
        marks.mark_weight(x, MESH, ranks_mark(mesh))
    else:
        marks.mark(x.get_defining_op(), MESH, ranks_mark(mesh))
    return x


def _named(name: str) -> Any:
    for op in paddle.static.default_main_program().global_block().ops:
        for value in op.results():
            if value.initialized() and value.has_name and value.name == name:
                return value
    raise ModelError(f"auto.shard_tensor: the main program has no value named {name!r}; pass the tensor itself")


def _annotate_each(tensors: Sequence[Any], mesh: ProcessMesh, specs: Sequence[Spec] | None, what: str) -> None:
    if specs is not None and len(specs) != len(tensors):
        raise ModelError(
            f"auto.shard_op has {len(specs)} shard specs for {len(tensors)} {what}; give one for each, "
            "or None for one that is left to the compiler"
        )
    for tensor, spec in zip(tensors, specs or ()):
        if spec is not None:
            _annotate(tensor, mesh, spec, "shard_op")


def shard_op(
    op: Callable[..., Any],
    process_mesh: ProcessMesh | None = None,
    in_shard_specs: Sequence[Spec] | None = None,
    out_shard_specs: Sequence[Spec] | None = None,
    **kwargs: Any,
) -> Callable[..., Any]:
    """`op`, a function or a layer, running on the mesh's ranks, with a shard spec for each input and output."""
    mesh = resolved(process_mesh, "shard_op")
    if not callable(op):
        raise ModelError(f"auto.shard_op was given a {type(op).__name__}; pass a function or a layer")
    if kwargs:
        raise ModelError(
            f"auto.shard_op does not take {', '.join(kwargs)}; remove it, and set pipeline.vpp_degree for chunks"
        )

    @paddle.jit.not_to_static
    def sharded(*args: Any, **options: Any) -> Any:
        _annotate_each(args, mesh, in_shard_specs, "positional arguments")
        with mesh:
            result = op(*args, **options)
        _annotate_each(result if isinstance(result, list | tuple) else [result], mesh, out_shard_specs, "results")
        return result

    return sharded
