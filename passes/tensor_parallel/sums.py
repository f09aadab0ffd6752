"""Moving sums over the ranks to where they meet others, so that one all-reduce serves several."""

from autostrategy.graph import Op, Value
from autostrategy.graph.ir import DETACH
from autostrategy.graph.ops import Trait, has, operands, ports

from .layouts import PARTIAL, REPLICATE, SHARED, OpSharding
from .regions import Choices


def merge_forward_sums(choices: Choices) -> None:
    """Add the results of rows before they are summed, as those of a base matrix and of its adapter."""
    # For each value that could be a partial sum, the ops since the row that would then run on terms.
    pending: dict[Value, dict[Op, OpSharding]] = {}
    for op in choices.graph.ops:
        if op in choices.shardings:
            if choices.shardings[op].layouts[len(operands(op))] is PARTIAL:
                pending[op.result] = {}
            continue
        terms = [value for value in dict.fromkeys(op.inputs) if value in pending and choices.only_reader(value)]
        if terms and (sharding := _on_terms(choices, op, terms)):
            pending[op.result] = {**{k: v for value in terms for k, v in pending[value].items()}, op: sharding}
            if len(terms) > 1:
                choices.shardings.update(pending[op.result])
                pending[op.result] = {}


def _on_terms(choices: Choices, op: Op, terms: list[Value]) -> OpSharding | None:
    """How to run an op that is linear in `terms`, and otherwise reads nothing that depends on the batch."""
    kind, others = op.kind.removesuffix("_"), [value for value in op.inputs if value not in terms]
    if op.primitive or len(op.results) > 1 or not op.result.is_float or not op.result.is_static:
        return None
    if any(value in choices.batched or value in choices.weights for value in others):
        return None
    if kind in ("add", "add_n", "subtract"):
        is_plain = len(op.inputs) == len(operands(op)) and all(term.shape == op.result.shape for term in terms)
        return OpSharding(None, (PARTIAL,) * len(ports(op))) if is_plain else None
    is_linear = has(op, Trait.LINEAR) or kind in ("cast", "matmul") or (kind == "scale" and not op.attrs["bias"])
    if not is_linear or len(op.inputs) - len(others) > 1:
        return None
    return OpSharding(None, (*(PARTIAL if arg is terms[0] else SHARED for arg in operands(op)), PARTIAL))


def merge_backward_sums(choices: Choices) -> None:
    """Let terms of a gradient flow back through replicated ops, up to the input of a column, where one sum takes all.

    So it is with a single key head, and with the first matrix of a column's adapter. Their weights then get terms too.
    """
    free = (op for op in choices.graph.ops if op not in choices.shardings and op.primitive is None)
    ops = {op for op in free if choices.weights.keys().isdisjoint(op.inputs)}
    while (kept := _from_column_inputs(choices, _given_terms(choices, ops))) != ops:
        ops = kept
    for op in ops:
        results = (SHARED if _has_gradient(choices, value) else REPLICATE for value in op.results)
        choices.shardings[op] = OpSharding(None, (*[SHARED] * len(operands(op)), *results))


def shared_weights(choices: Choices) -> list[Value]:
    """The trained weights of whose gradient every reader gives only a term. A sparse gradient has its own way."""
    trained = (variable.value for variable in choices.graph.variables.values() if variable.trainable)
    return [
        weight
        for weight in trained
        if weight not in choices.weights
        and (readers := _gradient_readers(choices, weight))
        and all(choices.read_as(op, weight) == {SHARED} and not has(op, Trait.READS_ROWS) for op in readers)
    ]


def _has_gradient(choices: Choices, value: Value) -> bool:
    """Whether or not this graph trains, so that evaluation is split as training is."""
    return value.is_float and value in choices.weighted


def _gradient_readers(choices: Choices, value: Value) -> list[Op]:
    readers = choices.graph.users.get(value, ()) if _has_gradient(choices, value) else ()
    passing = (op for op in readers if op.impl is not DETACH and not has(op, Trait.FILLS))
    return [op for op in passing if op.primitive or any(result.is_float for result in op.results)]


def _given_terms(choices: Choices, ops: set[Op]) -> set[Op]:
    """Those of `ops` whose results get nothing but terms of their gradients."""
    found: set[Op] = set()
    for op in reversed(choices.graph.ops):
        if op in ops and choices.returned.isdisjoint(op.results):
            reads = [(reader, value) for value in op.results for reader in _gradient_readers(choices, value)]
            if reads and all(reader in found or choices.read_as(reader, value) == {SHARED} for reader, value in reads):
                found.add(op)
    return found


def _from_column_inputs(choices: Choices, ops: set[Op]) -> set[Op]:
    """Those of `ops` that need no sum of an activation's gradient that is not made anyway."""
    linear = (op for op in choices.linear if op in choices.shardings and choices.shardings[op].factor)
    reached = {v for op in linear for v in op.inputs if v in choices.batched and SHARED in choices.read_as(op, v)}
    found: set[Op] = set()
    for op in choices.graph.ops:
        sources = [value for value in op.inputs if _has_gradient(choices, value)]
        if choices.batched.isdisjoint(op.inputs):
            # A cast or a transpose of a weight: summing before it moves no more than summing after it.
            if op in ops and [value.numel for value in sources] == [op.result.numel]:
                found.add(op)
        elif not reached.isdisjoint(op.inputs):
            if op in ops and reached.issuperset(choices.batched.intersection(sources)):
                found.add(op)
            if op in found or not sources:
                reached.update(op.results)
    return found
