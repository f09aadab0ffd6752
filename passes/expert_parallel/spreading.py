"""The pass that spreads experts over the ep ranks."""

from collections.abc import Sequence
from itertools import chain

from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.errors import ModelError, StrategyError
from autostrategy.graph import Graph, Mesh, Op
from autostrategy.graph.experts import Findings, Mixture, find_experts
from autostrategy.graph.experts.families import unlike_lists
from autostrategy.graph.primitives.experts import CHOSEN
from autostrategy.graph.primitives.python import EAGER_REGION

from .dispatch import MIXTURE, Dispatch, collapsed
from .loads import expected_rows, selections
from .weights import Placement, Weights

_ANNOTATE = "call like experts, which treat each token by itself, through auto.experts(experts, x, indices)"
_NOTHING_LIKE = "it has neither like layers that work side by side, nor stacked weights and a router"


@register_pass("expert_parallel")
class ExpertParallel(Pass):
    phase = "placement"
    sections = ("mesh.ep",)
    after = ("split_sequence",)
    provides = ("spread_experts",)

    def enabled(self, mesh: Mesh) -> bool:
        return mesh.ep > 1

    def apply(self, graph: Graph, context: Context) -> Graph:
        found, ranks = find_experts(graph), context.mesh.ep
        _refuse_broken_annotations(graph, found)
        placement = context.decide("experts", lambda: _placed(found, graph, context))
        mixtures = [each for each in found.mixtures if each.indices or placement.has(each.family, ranks)]
        rows = {id(mixture): expected_rows(graph, mixture) for mixture in mixtures}
        expected = _expected(graph, mixtures, rows)
        rewriter = context.rewriter(collapsed(graph, mixtures))
        weights, gathers = Weights(rewriter, placement, context), list[tuple[Op, str]]()
        for op in rewriter:
            if op.impl is MIXTURE:
                mixture = op.attrs["_mixture"]
                _check_placed(mixture, placement, context)
                count = mixture.family.size // ranks
                own = range(context.expert_rank * count, (context.expert_rank + 1) * count)
                weights.begin_mixture()
                Dispatch(rewriter, mixture, own, weights.slices, rows[id(mixture)])
            elif op.impl is CHOSEN:
                rewriter.replace(op.result, op.args[0])
            elif names := [weights.spread[value] for value in op.inputs if value in weights.spread]:
                gathers.append((op, names[0]))
                rewriter.keep(op.reading(weights.whole))
            elif op.results and op.result in expected:
                rewriter.keep(op.replace(attrs={**op.attrs, "_expected": expected[op.result]}))
            else:
                rewriter.keep(op)
        for op, name in gathers[:1]:
            reader = "an eager region" if op.impl is EAGER_REGION else op.kind
            context.note(
                f"{context.where('mesh.ep')}: {op.source or op.layer or 'the model'}: {reader} reads {name} other than "
                f"as one expert's weight on its tokens, so the ep ranks gather it; to send tokens instead, {_ANNOTATE}"
            )
        for name, output in graph.outputs.items():
            if output.value in weights.spread:
                raise StrategyError(
                    f"{context.where('mesh.ep')}: {weights.spread[output.value]} is spread over ranks, so it cannot be "
                    f"returned as {name}; read it with state_dict()"
                )
        return rewriter.finish(variables=weights.variables)


def _expected(graph: Graph, mixtures: Sequence[Mixture], rows: dict[int, int]) -> dict[object, int]:
    """By the first results of the ops that select each expert's rows."""
    return {
        op.result: rows[id(mixture)]
        for mixture in mixtures
        if -1 in mixture.experts[0].lead
        for expert in mixture.experts
        for op in selections(graph, expert.inputs[0])
    }


def _placed(found: Findings, graph: Graph, context: Context) -> Placement:
    if found.families:
        return Placement.of(found.families, graph, context)
    reasons = (f"{name} looks like experts, but {why}" for name, why in found.obstacles.items())
    unlike = unlike_lists(graph, context.model.keys if context.model else {})
    in_regions = (
        f"an eager region calls the layers of {path}, and they are not independent, relate rows or write state"
        for _, path in sorted(graph.assumes.ladder.no_experts if graph.assumes else ())
    )
    reason = next(chain(reasons, unlike, in_regions), _NOTHING_LIKE)
    raise StrategyError(
        f"{context.where('mesh.ep')}: no experts were found in the model: {reason}; {_ANNOTATE}, or remove the setting"
    )


def _refuse_broken_annotations(graph: Graph, found: Findings) -> None:
    for op in (op for op in graph.ops if op.impl is CHOSEN):
        if why := found.obstacles.get(place := op.source or op.layer or "the model"):
            raise ModelError(
                f"{place}: auto.experts cannot send tokens to these experts, as {why}; pass the stacked parameters "
                "themselves, and a function that works on the last axis alone"
            )


def _check_placed(mixture: Mixture, placement: Placement, context: Context) -> None:
    if not placement.has(mixture.family, context.mesh.ep):
        raise StrategyError(
            f"{context.where('mesh.ep')}: {mixture.family.name}: the first batch did not come to these experts, so "
            "they were not spread; begin with a batch, and a mode, that does"
        )
