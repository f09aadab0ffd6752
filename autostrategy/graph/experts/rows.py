"""Ops that treat each token by itself, and so can run on tokens from anywhere.

A tensor of rows has its features along its last axis. The axes before that are its `lead`, but for some of length 1.
"""

from collections.abc import Container, Sequence

from autostrategy.graph.analysis import downstream, live_ops
from autostrategy.graph.ir import DETACH, Op, Value, map_args
from autostrategy.graph.ops import FactorKind, ports, row_of

Lead = tuple[int, ...]


def has_rows(value: Value, lead: Lead) -> bool:
    shape, first = value.shape, len(value.shape) - len(lead) - 1
    return bool(lead) and first >= 0 and shape[first:-1] == lead and set(shape[:first]) <= {1} and shape[-1] >= 0


def with_lead(value: Value, lead: Lead, new: Lead) -> Value:
    """A new value with other sizes for `lead`. What only a gradient reads, such as a norm's mean, gets them too."""
    if has_rows(value, lead):
        return value.like(shape=(*value.shape[: -len(lead) - 1], *new, value.shape[-1]))
    return value.like(shape=new if len(value.shape) == len(lead) else (-1,) * len(value.shape))


def keeps_rows_apart(op: Op, lead: Lead, varying: Container[Value], read: Container[Value]) -> bool:
    """The operands that are `varying` must be rows, and so must the results that are `read`."""
    rule, rows = row_of(op).factors, {v for v in op.inputs if v in varying} | {v for v in op.results if v in read}
    if rule is None or op.effect or (op.primitive and op.impl is not DETACH):
        return False
    if not all(has_rows(value, lead) for value in rows):
        return False
    # With open sizes, an axis of length 1 does not pass for one that broadcasts.
    opened = {value: with_lead(value, lead, (-1,) * len(lead)) for value in (*rows, *op.results)}
    factors = rule(op.reading(lambda value: opened.get(value, value)).replace(outs=map_args(op.outs, opened.get)))
    passed = [factor.dims for factor in factors if factor.kind is FactorKind.PASSED and not factor.rewrites]
    tensors = {port: each for port, each in enumerate(ports(op)) if each in rows or each not in op.results}
    found = [[getattr(dims[port], "axis", None) for port in tensors] for dims in passed]
    wanted = (
        [len(v.shape) - back if v in rows else None for v in tensors.values()] for back in range(2, len(lead) + 2)
    )
    return all(axes in found for axes in wanted)


def is_by_row(ops: Sequence[Op], given: Value, result: Value) -> bool:
    """Whether these ops, an expert's, compute each row of its result from that row of its operand alone."""
    live = live_ops(ops, [result])
    varying, read = downstream(live, [given]), {result, *(value for op in live for value in op.inputs)}
    on_rows = (op for op in live if op.effect or not varying.isdisjoint(op.inputs))
    is_kept = result in varying and result.shape[:-1] == given.shape[:-1]
    return is_kept and all(keeps_rows_apart(op, given.shape[:-1], varying, read) for op in on_rows)
