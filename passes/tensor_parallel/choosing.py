"""Choosing what to split: column and row pairs, the vocabulary, and what annotations ask for."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from autostrategy.graph import Op, Shard, Value
from autostrategy.graph.analysis import downstream
from autostrategy.graph.ops import FactorKind, Trait, has

from .adapters import over_rank
from .layouts import PARTIAL, OpSharding, can_pad, solve
from .regions import Blocked, Choices, Region
from .rules import divisible_factors
from .vocabulary import by_class


def choose_pairs(choices: Choices) -> dict[Op, Op]:
    """Try each linear op as a row, and keep those whose inputs lead back to columns.

    Starting at the row finds a fused projection's sections, which only the ops after it tell. Returns the op at
    which the sizes did not divide, for the rows that failed for that reason.
    """
    uneven: dict[Op, Op] = {}
    rows = _possible_rows(choices)
    for patient in (False, True):
        for op in rows:
            if op in choices.shardings:
                continue
            region = Region(choices, closed=True, patient=patient)
            sharding = solve(op, choices.linear[op], {}, choices.parts)
            try:
                if sharding is None:
                    raise Blocked(op)
                region.adopt(op, sharding)
                region.grow()
            except Blocked as blocked:
                if blocked.uneven:
                    uneven.setdefault(op, blocked.uneven)
            else:
                if region.columns:
                    region.commit()
    return uneven


def _possible_rows(choices: Choices) -> list[Op]:
    """In the order in which to try them.

    A product with projected positions, head by head, looks like a linear op since they do not depend on the batch.
    It comes last, so that the attention around it is split by head and not within each head.
    """
    constant = [op for op in choices.graph.ops if choices.batched.isdisjoint(op.inputs)]
    projected = downstream(constant, (op.result for op in constant if has(op, Trait.LOW_PRECISION)))

    def is_score(op: Op) -> bool:
        if projected.isdisjoint(op.inputs):
            return False
        return any(f.kind is FactorKind.PASSED and all(f.dims[:2]) for f in divisible_factors(op))

    ranks = over_rank(choices)
    return sorted((op for op in choices.linear if op not in ranks), key=is_score)


def pull(choices: Choices, value: Value, split: Shard) -> None:
    """Have `value` computed in parts, as far back as that goes."""
    region = Region(choices, closed=False, patient=True)
    with suppress(Blocked):
        region.want(value, split)
        region.grow()
        region.commit()


def choose_tables(choices: Choices) -> bool:
    """Split the embedding tables that the batch indexes. Returns whether there was one."""
    tables = [op.args[1] for op in choices.graph.ops if op.kind == "embedding" and op.args[0] in choices.batched]
    for table in tables:
        if can_pad(table.shape[0], choices.parts):
            pull(choices, table, Shard(0))
    return any(weight_behind(choices, table) in choices.weights for table in tables)


def choose_classes(choices: Choices) -> bool:
    """Split the logits of each cross entropy that follows a linear op. Returns whether there was one."""
    before = len(choices.shardings)
    for op in choices.graph.ops:
        if sharding := by_class(op, choices.graph, choices.parts):
            region = Region(choices, closed=False, patient=True)
            with suppress(Blocked):
                region.adopt(op, sharding)
                region.grow()
                if region.columns:
                    region.commit()
    return len(choices.shardings) > before


def promote_biases(choices: Choices) -> bool:
    """Add each row's bias ahead of the sum. Returns whether there was one."""
    before = len(choices.shardings)
    for op in filter(choices.is_row, choices.linear):
        if (add := choices.only_reader(op.result)) and add.kind == "add":
            others = [value for value in add.inputs if value not in choices.batched]
            if others and add.result.shape == op.result.shape:
                choices.shardings[add] = OpSharding(None, (PARTIAL,) * 3)
    return len(choices.shardings) > before


def weight_behind(choices: Choices, value: Value) -> Value:
    """The weight of which `value` is a cast, a transpose or a masked copy."""
    while op := choices.graph.producers.get(value):
        sources = [source for source in op.inputs if source in choices.weighted]
        if not sources:
            break
        value = max(sources, key=lambda source: source.numel)
    return value


def left_whole(choices: Choices, uneven: dict[Op, Op]) -> Iterator[str]:
    """A note for each reason why matrices are not split."""
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for op in choices.linear:
        matrix = next(v for v in op.inputs if v in choices.weighted and v not in choices.batched)
        weight = weight_behind(choices, matrix)
        if weight in choices.weights or weight in choices.asked:
            continue
        if op in choices.shardings and choices.shardings[op].factor is None:
            continue  # whole by design within a pair, as a single key head and an adapter's narrow matrix are
        if op in choices.shardings:
            reason = "an op without a rule reads the whole weight first, and only its result is split"
        elif at := uneven.get(op):
            reason = f"a size in {at.kind}{f' at {at.source}' if at.source else ''} does not divide by {choices.parts}"
        else:
            reason = "no column and row pair was found; mp_optimization splits a vocabulary, shard_tensor any weight"
        names[reason][choices.graph.names[weight]] = None
    for reason, found in names.items():
        more = f" and {len(found) - 3} more" if len(found) > 3 else ""
        yield f"every mp rank holds the whole of {', '.join(list(found)[:3])}{more}: {reason}"
