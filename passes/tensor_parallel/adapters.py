"""Recognising low-rank adapters, such as LoRA's `x @ W + x @ A @ B`."""

from collections.abc import Iterable

from autostrategy.graph import Op, Value

from .regions import Choices

# What may stand around an adapter's matrices. With an activation function between them, they are a pair like any other.
_AROUND = ("add", "assign", "cast", "divide", "dropout", "multiply", "reshape", "scale")


def over_rank(choices: Choices) -> set[Op]:
    """The linear ops that sum over an adapter's rank. To split that costs an all-reduce and saves almost nothing."""
    found: set[Op] = set()
    for terms in _sums(choices):
        widths = {_input(choices, term): choices.linear[term].period for term in terms}
        for term in terms:
            chain = [term]
            while before := _linear_behind(choices, _input(choices, chain[-1])):
                if width := widths.get(_input(choices, before)):
                    found.update(link for link in chain if choices.linear[link].period < width)
                    break
                chain.append(before)
    return found


def _sums(choices: Choices) -> Iterable[list[Op]]:
    """The groups of linear ops whose results are added up, and read by nothing else."""
    sums: dict[Value, list[Op]] = {}
    for op in choices.graph.ops:
        if op.kind.removesuffix("_") in ("add", "add_n") and len(choices.batched.intersection(op.inputs)) > 1:
            terms = sums[op.result] = []
            for source in (_behind(choices, value) for value in op.inputs):
                if choices.only_reader(source):
                    linear = _linear_behind(choices, source)
                    terms += [linear] if linear else sums.pop(source, ())
    return (terms for terms in sums.values() if len(terms) > 1)


def _linear_behind(choices: Choices, value: Value) -> Op | None:
    op = choices.graph.producers.get(value)
    return op if op in choices.linear else None


def _input(choices: Choices, linear: Op) -> Value:
    return _behind(choices, next(value for value in linear.inputs if value in choices.batched))


def _behind(choices: Choices, value: Value) -> Value:
    """The activation of which `value` is a scaled, shifted, cast or masked copy."""
    while (op := choices.graph.producers.get(value)) and op.kind.removesuffix("_") in _AROUND:
        sources = [source for source in op.inputs if source in choices.batched]
        if len(sources) != 1:
            break
        (value,) = sources
    return value
