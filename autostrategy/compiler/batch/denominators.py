"""What a loss is a mean over, so that the losses of several batches can be joined into that of the data set."""

from collections.abc import Iterator

import paddle

from autostrategy.backend.capture.calling import TERM
from autostrategy.compiler.batch.spelling import decomposed
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Const, Graph, Output, Value
from autostrategy.graph.ops import Trait, has

ADDEND, COUNT = "addend:", "count:"  # before an addend's number and its loss's name, among a graph's outputs
_THROUGH = ("scale", "cast", "assign", "detach", "reshape", "squeeze", "unsqueeze")


def with_denominators(graph: Graph) -> Graph:
    """Each addend of a loss is an output, and so is what it is divided by, where the graph shows that."""
    graph = decomposed(graph, "")
    rewriter, outputs = Rewriter(graph, ""), dict(graph.outputs)
    rewriter.ops += graph.ops
    for name, output in graph.outputs.items():
        if (name == "loss" or name.startswith(TERM)) and output.value.numel == 1:
            for number, addend in enumerate(_addends(graph, output.value)):
                outputs[f"{ADDEND}{number}:{name}"] = Output(addend)
                if (count := _denominator(graph, addend)) is not None:
                    rewriter.at(graph.producers[addend], marks={})
                    count = count if isinstance(count, Value) else rewriter.call(paddle.assign, count)
                    outputs[f"{COUNT}{number}:{name}"] = Output(count)
    return rewriter.finish(outputs=outputs)


def _addends(graph: Graph, loss: Value) -> Iterator[Value]:
    waiting = [loss]
    while waiting:
        op = graph.producers.get(value := waiting.pop())
        if op is not None and op.kind in ("add", "add_n") and all(type(arg) is not Const for arg in op.args):
            waiting += op.inputs[::-1]
        elif op is not None and op.kind == "scale" and op.args[1] == _one(op.args[1]) and not op.attrs["bias"]:
            waiting.append(op.args[0])  # Python's sum() starts from 0
        else:
            yield value


def _one(arg: Const | Value) -> Const | None:
    return Const(1.0, arg.dtype, arg.shape, arg.on_host) if isinstance(arg, Const) else None


def _denominator(graph: Graph, value: Value) -> Value | Const | None:
    while op := graph.producers.get(value):
        if op.kind == "divide" and len(op.inputs) == 2 and op.args[1].numel == 1:
            divisor = graph.producers.get(op.args[1])
            return None if divisor and has(divisor, Trait.AVERAGES) else op.args[1]
        if has(op, Trait.AVERAGES) and op.args[0].shape:
            return Const(float(op.args[0].numel), "float32", ())
        if op.kind == "where":
            return next(filter(None, (_denominator(graph, each) for each in op.inputs[1:])), None)
        if not (op.kind in _THROUGH or has(op, Trait.AVERAGES)) or not op.inputs:
            return None
        value = op.inputs[0]
    return None
