"""Putting a graph's ops on their chunks, and keeping later graphs to the placement of the first."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from autostrategy.compiler.pass_manager import Context
from autostrategy.graph import Graph, Op, Primitive, Value
from autostrategy.graph.ir import map_args

from .chain import Chain

HAND_ON = Primitive("hand_on", lambda ctx, op, weight: weight.clone(), vjp=lambda rewriter, op, grads, _: grads)


@dataclass(frozen=True)
class StageAssignment:
    """What the first graph settles for all."""

    chunks: Mapping[Hashable, int]  # by the keys of a Chain
    holders: Mapping[str, frozenset[int]]  # the chunks that hold each weight

    @classmethod
    def of(cls, chain: Chain, chunks: Mapping[Op, int]) -> "StageAssignment":
        holders: dict[str, frozenset[int]] = defaultdict(frozenset)
        for op, chunk in chunks.items():
            for name in chain.weights[op]:
                holders[name] |= {chunk}
        return cls({chain.keys[op]: chunk for op, chunk in chunks.items()}, dict(holders))

    def follow(self, chain: Chain) -> dict[Op, int]:
        """Each op goes where it was in the first graph, as far as its inputs and its weights allow."""
        chunks: dict[Op, int] = {}
        for unit in chain.between(chain.places):
            holders = [self.holders[name] for op in unit for name in chain.weights[op] if name in self.holders]
            sources = [chunks.get(source, 0) for op in unit for source in chain.sources(op)]
            earliest = max([0, *sources, *map(min, holders)])
            wish = max(earliest, *(self.chunks.get(chain.keys[op], 0) for op in unit))
            fitting = [chunk for chunk in frozenset.intersection(*holders) if chunk >= earliest] if holders else [wish]
            chunk = min(fitting, key=lambda chunk: (abs(chunk - wish), chunk), default=earliest)
            chunks.update(dict.fromkeys(unit, chunk))
        return chunks


def placed(chain: Chain, layout: StageAssignment, context: Context) -> Graph:
    """The graph in the order of its chunks, each with the floating ops that it reads."""
    graph, rewriter = chain.graph, context.rewriter(chain.graph)
    local: dict[tuple[Value, int], Value] = {}
    emitted: set[Op] = set()
    slots, needs = _slots(chain, layout.follow(chain))
    lent = _lent(graph, layout, needs, context)
    for chunk in range(graph.schedule.chunks):
        for position, index in sorted(slots[chunk]):
            op = original = chain.forward[index]
            changes: dict = {"stage": chunk}
            if any((value, chunk) in local for value in op.inputs):
                op = op.reading(lambda value, chunk=chunk: local.get((value, chunk), value))  # type: ignore[misc]
            if original in emitted:
                changes["outs"] = map_args(op.outs, Value.like)
            if position != index:
                # Passes that follow take a layer's ops to lie together, so a moved op joins its reader's layer.
                reader = chain.forward[position]
                changes |= {"scope": reader.scope, "marks": reader.marks, "origin": rewriter.origin}
            made = rewriter.keep(op.replace(**changes))
            if original in emitted:
                local.update({(old, chunk): new for old, new in zip(op.results, made.results)})
            emitted.add(original)
        rewriter.at(stage=chunk)
        for weight, borrower in lent[chunk]:
            local[weight, borrower] = rewriter.emit(HAND_ON, [weight], [weight.like()]).result
    rewriter.ops += [op for op in graph.ops if op.role != "forward"]
    return rewriter.finish()


_Needs = dict[Value, dict[int, int]]  # the position of a value's first reader in each chunk


def _slots(chain: Chain, chunks: Mapping[Op, int]) -> tuple[dict[int, list[tuple[int, int]]], _Needs]:
    """For each chunk, the position and the index of its ops. One from elsewhere takes its first reader's position."""
    slots: dict[int, list[tuple[int, int]]] = defaultdict(list)
    needs: _Needs = defaultdict(dict)
    around = None  # the chunk of the next op that does not float
    for index, op in reversed(list(enumerate(chain.forward))):
        if op in chain.floating:
            positions: dict[int, int] = {}
            for value in op.results:
                for chunk, position in needs[value].items():
                    positions[chunk] = index if chunk == around else min(position, positions.get(chunk, position))
        else:
            around = chunks[op]
            positions = {around: index}
        for chunk, position in positions.items():
            slots[chunk].append((position, index))
            for value in op.inputs:
                needs[value][chunk] = min(position, needs[value].get(chunk, position))
    return slots, needs


def _lent(graph: Graph, layout: StageAssignment, needs: _Needs, context: Context) -> dict[int, list[tuple[Value, int]]]:
    """For each chunk, the weights that it sends to later ones which read them but do not hold them."""
    lent: dict[int, list[tuple[Value, int]]] = defaultdict(list)
    for name, variable in graph.variables.items():
        holders = layout.holders.get(name)
        for chunk in sorted(needs[variable.value].keys() - holders) if holders else ():
            home = max(home for home in layout.holders[name] if home < chunk)
            lent[home].append((variable.value, chunk))
            context.note(
                f"pipeline: {name} is held by stage {home}, where the first batch read it, but this mode or shape "
                f"reads it on stage {chunk}, so it is sent there with every micro-batch"
            )
    return lent
