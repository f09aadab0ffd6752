"""A forward graph as a whole PIR program with parameters, and as the files of an inference model."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any, NamedTuple

import paddle

from autostrategy.backend import modes, tensors
from autostrategy.backend.capture.programs import ProgramModel
from autostrategy.backend.capture.shortcuts import create_parameter
from autostrategy.backend.capture.specs import Spec
from autostrategy.backend.lower.templates import declare, emit
from autostrategy.backend.tensors import Tensor
from autostrategy.errors import ModelError
from autostrategy.graph import Graph, Value
from autostrategy.graph.analysis import live_ops
from autostrategy.graph.ir import DETACH, LOAD


class Forward(NamedTuple):
    program: Any
    feeds: dict[str, Any]
    outputs: dict[str, Any]


def _ops(graph: Graph) -> list[Any]:
    """Without the writes to buffers."""
    return live_ops(graph.ops, [output.value for output in graph.outputs.values()], effects=False)


def variables_read(graph: Graph) -> set[str]:
    values = [*(value for op in _ops(graph) for value in op.inputs), *(out.value for out in graph.outputs.values())]
    return {graph.names[value] for value in values if value in graph.names}


def build(graph: Graph, names: Sequence[str]) -> Forward:
    """`names` are those of the batch's arrays. The graph may hold only Paddle's own ops."""
    program = paddle.static.Program()
    sources: dict[Any, Any] = {}
    with modes.building(program):
        feeds = {}
        for value, feed in graph.feeds.items():
            sources[value] = feeds[names[feed.number]] = declare(names[feed.number], value)
        for name in sorted(variables_read(graph)):
            sources[graph.variables[name].value] = _parameter(name, graph.variables[name].value)
        for op in _ops(graph):
            if op.impl is DETACH or op.impl is LOAD:
                sources[op.result] = sources[op.args[0]]
            elif op.primitive:
                raise ModelError(f"{op.source or 'the model'}: {op.kind} is not one of Paddle's ops, so it has no PIR")
            else:
                sources.update(zip(op.results, emit(op, sources.__getitem__)[1]))
    return Forward(program, feeds, {name: sources[out.value] for name, out in graph.outputs.items()})


def _parameter(name: str, like: Value) -> Any:
    zeros = paddle.nn.initializer.Constant(0)  # it goes to a startup program that is never run
    return create_parameter(like.dtype, list(like.shape), name, initializer=zeros)


def save(graph: Graph, names: Sequence[str], weights: Mapping[str, Tensor], prefix: Path) -> None:
    """Write `prefix`.json and `prefix`.pdiparams, for paddle.jit.load and paddle.inference."""
    with modes.temporary_scope() as scope:
        _save(graph, build(graph, names), weights, scope, prefix)


def _save(graph: Graph, forward: Forward, weights: Mapping[str, Tensor], scope: Any, prefix: Path) -> None:
    forward.program.set_is_test_attr()
    _round_in_float64(forward)
    _copy_for_overwriters(forward.program)
    for name in variables_read(graph):
        with modes.eager():  # an RNN's dropout state has no value until it is used
            value = graph.variables[name].value
            tensor = weights[name] if name in weights else tensors.full([1], 0, value.dtype)
        tensors.share(scope.var(name).get_tensor(), tensor)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{prefix.name}.", dir=prefix.parent) as folder:
        with modes.building(forward.program), modes.quiet(), paddle.static.scope_guard(scope):
            feeds, outputs = list(forward.feeds.values()), list(forward.outputs.values())
            executor = paddle.static.Executor(modes.place())
            paddle.static.save_inference_model(f"{folder}/model", feeds, outputs, executor, program=forward.program)
        for path in sorted(Path(folder).iterdir(), reverse=True):
            os.replace(path, f"{prefix}{path.suffix}")


def save_program(program: bytes, path: Path) -> None:
    """Write a further program beside an inference model, whole or not at all."""
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        (draft := Path(folder, "program")).write_bytes(program)
        os.replace(draft, path)


def _round_in_float64(forward: Forward) -> None:
    """Paddle Inference gives a float32 `round` to oneDNN, which takes 170 ns an element. The results are the same."""
    with modes.building(forward.program):
        for op in list(forward.program.global_block().ops):
            if op.name() == "pd_op.round" and op.result(0).dtype == paddle.float32 and not op.attrs()["decimals"]:
                paddle.pir.set_insertion_point(op)
                rounded = paddle.round(op.operand_source(0).cast("float64")).cast("float32")
                op.result(0).replace_all_uses_with(rounded)
                forward.outputs.update({n: rounded for n, v in forward.outputs.items() if v.is_same(op.result(0))})
                op.erase()
        paddle.pir.reset_insertion_point_to_end()


def _copy_for_overwriters(program: Any) -> None:
    """Give an op that has an in-place form its own copy of a tensor that others may read after it.

    Paddle Inference takes the result of a oneDNN kernel for a copy, and lets such an op overwrite it, silently.
    """
    ops = list(program.global_block().ops)
    earlier: dict[int, int] = {}  # for each op, itself and those that it depends on, as bits
    bit = {op.id(): 1 << place for place, op in enumerate(ops)}
    fed = sum(bit[op.id()] for op in ops if op.name() == "pd_op.data")
    exposed = []
    for op in ops:
        makers = [value.get_defining_op().id() for value in op.operands_source() if value.initialized()]
        earlier[op.id()] = reduce(or_, (earlier[maker] for maker in makers), bit[op.id()])
        kind = op.name().removeprefix("pd_op.")
        if not makers or not hasattr(paddle._C_ops, f"{kind}_"):
            continue
        operand = op.operand(int(kind == "where"))
        x = operand.source()
        if x.is_dense_tensor_type() and x.dtype == paddle.float32 and earlier[x.get_defining_op().id()] & fed:
            readers = [reader for reader in x.all_used_ops() if not reader.name().startswith("pd_op.shape")]
            if any(not earlier[op.id()] & bit[reader.id()] for reader in readers):
                exposed.append((op, operand))
    with modes.building(program):
        for number, (op, operand) in enumerate(exposed):
            paddle.pir.set_insertion_point(op)
            # Each is 1 in float32, but equal ones would be merged into one copy.
            operand.set_source(paddle.scale(operand.source(), paddle.full([1], 1 + number * 2.0**-50, "float32")))
        paddle.pir.reset_insertion_point_to_end()


def fetched_graph(model: ProgramModel) -> tuple[Graph, list[str]]:
    """A static script's graph of the values that were last fetched, other than the loss."""
    if len(model.fetches) == 1:
        raise ModelError(
            "the inference model computes what the last run fetched beside the loss, which was nothing; "
            "call run(feed, fetch_list=[logits]) first"
        )
    declared = model.declared()
    graph = model.trace("predict", [Spec(tuple(s.shape), tensors.dtype_name(s.dtype)) for s in declared.values()])
    return with_outputs(graph, [name for name in model.fetches if name != "loss"]), list(declared)


def with_outputs(graph: Graph, names: Sequence[str]) -> Graph:
    """The graph of some of the outputs, without the feeds that they do not need."""
    graph = graph.replace(outputs={name: graph.outputs[name] for name in names})
    ops = _ops(graph)
    read = {value for op in ops for value in op.inputs} | {output.value for output in graph.outputs.values()}
    return graph.replace(ops=tuple(ops), feeds={value: feed for value, feed in graph.feeds.items() if value in read})
