"""Pruning and quantizing weights: forward reads a rounded and masked copy of each."""

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import paddle

from autostrategy.backend import tensors
from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.compression.transforms import records
from autostrategy.compression.transforms.quantize import highest
from autostrategy.compression.transforms.records import Mask, Treatment
from autostrategy.graph import Graph, Mesh, Op, Primitive, Value, Variable
from autostrategy.graph.primitives.optimizer import GRADIENT_NORMS
from autostrategy.runtime.context import ExecutionContext
from autostrategy.runtime.state.sources import Source
from autostrategy.runtime.state.training_state import State
from autostrategy.runtime.stateful_pass import StatefulPass

from .recipe import TECHNIQUES, Ranking, Recipe
from .sites import SECTION

_RECIPE = "compression recipe"


def _round(ctx: ExecutionContext, op: Op, weight: Any) -> Any:
    counters = ctx.state.counters
    return op.attrs["_rounding"].apply(op.attrs["weight"], weight, counters.updates, counters.seed)


def _mask(ctx: ExecutionContext, op: Op, source: Any) -> Any:
    mask = op.attrs["_mask"]
    if mask.learnt is not None or mask.repeat * mask.tile > 1:
        source = tensors.from_numpy(mask.kept(tensors.to_numpy(source), ctx.state.counters.updates))
    return tensors.cast(source, op.result.dtype).reshape(mask.shape)


def _score_gradient(ctx: ExecutionContext, op: Op, grad: Any) -> Any:
    mask = op.attrs["_mask"]
    if ctx.state.counters.updates < mask.offset:
        return tensors.full(op.result.shape, 0, op.result.dtype)
    summed = mask.collect(tensors.to_numpy(grad)).reshape(op.result.shape)
    return tensors.from_numpy(summed.astype(op.result.dtype))


def _to_scores(rewriter: Rewriter, op: Op, grads: list[Value], wanted: list[bool]) -> list[Value]:
    return [rewriter.emit(SCORE_GRADIENT, grads, [op.args[0].like()], **op.attrs).result]


def _snip_scores(ctx: ExecutionContext, op: Op) -> None:
    if ctx.update and not ctx.update.skipped:
        op.attrs["_snip"].score(ctx.state, ctx.update.unscale)


ROUND = Primitive("quantize_weight", _round, vjp=lambda rewriter, op, grads, wanted: list(grads))
MASK = Primitive("pruning_mask", _mask, _to_scores)
SCORE_GRADIENT = Primitive("pruning_mask_grad", _score_gradient)
SNIP_SCORES = Primitive("snip_scores", _snip_scores, effect=True)


@register_pass("compress_weights")
class CompressWeights(StatefulPass):
    sections = tuple(f"{SECTION}.{technique}" for technique in TECHNIQUES)
    after = ("kept_layers", "rounded_activations")
    provides = ("compression",)

    def __init__(self, *configs: Any, **attrs: Any) -> None:
        super().__init__(*configs, **attrs)
        self._waiting: WeakKeyDictionary[State, list[Ranking]] = WeakKeyDictionary()
        self._compiled: dict[str, Treatment] = {}

    def enabled(self, mesh: Mesh) -> bool:
        return any(config.shared_parameters.enabled for config in self.configs)

    def apply(self, graph: Graph, context: Context) -> Graph:
        recipe = context.decide(_RECIPE, lambda: Recipe(graph, context, dict(zip(TECHNIQUES, self.configs))))
        self._compiled = recipe.treatments
        variables = {**graph.variables, **_owned(graph, context, recipe)}
        treated = {variables[name].value: name for name in recipe.treatments if name in variables}
        rewriter = context.rewriter(graph)

        def read(value: Value) -> Value:
            """Each reader makes its own copy, which then never has to cross a pipeline stage."""
            name = treated.get(value)
            return _treated(rewriter, name, recipe.treatments[name], variables) if name else value

        for op in rewriter:
            rewriter.keep(op if treated.keys().isdisjoint(op.inputs) else op.reading(read))
        return rewriter.finish(variables=variables)

    def exported(self, graph: Graph, context: Context, metadata: dict[str, Any]) -> Graph:
        """The export treats the weights themselves, by the record of the last batch."""
        if "weights" not in metadata[records.KEY]:
            context.note("no weight is pruned or quantized in the export, as no batch has run yet; run one first")
        return graph

    def before_batch(self, state: State, context: Context) -> None:
        if state not in self._waiting:
            recipe = context.decisions[_RECIPE]
            records.record(state.counters.metadata, recipe.treatments)
            # A mask that has zeros was chosen before a checkpoint, or under another layout.
            self._waiting[state] = [r for r in recipe.rankings if tensors.to_numpy(state.value(r.mask.source)).all()]
            self._prune(state, recipe)

    def after_update(self, state: State, context: Context, skipped: bool) -> None:
        recipe, counters = context.decisions[_RECIPE], state.counters
        for name, treatment in recipe.treatments.items():
            rounding = treatment.rounding
            if rounding is None or (grid := rounding.grid(counters.updates)) is None:
                continue
            if not rounding.in_forward and not skipped:
                _overwrite(state, name, rounding.apply(name, state.whole(name), counters.updates, counters.seed))
            is_new = counters.updates == 1 or grid != rounding.grid(counters.updates - 1)
            if is_new and self.config.shared_parameters.quantize_verbose:
                context.note(f"{name} has {grid.bits} bits after update {counters.updates}")
        self._prune(state, recipe)

    def _prune(self, state: State, recipe: Recipe) -> None:
        for ranking in [ranking for ranking in self._waiting[state] if ranking.offset <= state.counters.updates]:
            kept = highest(_magnitudes(tensors.to_numpy(state.whole(ranking.weight)), ranking.mask), ranking.ratio)
            tensors.assign(state.value(ranking.mask.source), tensors.from_numpy(kept.astype("uint8")))
            self._waiting[state].remove(ranking)
        if recipe.snip:
            recipe.snip.prune(state)

    def shown(self, name: str, array: np.ndarray, source: Source) -> np.ndarray:
        # Placed state has the masks of this strategy only, whichever one wrote the checkpoint that it came from.
        is_placed = isinstance(source, State)
        treatment = self._compiled.get(name) if is_placed else records.treatment_of(source.counters.metadata, name)
        for mask in treatment.masks if treatment else ():
            kept = mask.kept(tensors.to_numpy(source.whole(mask.source)), source.counters.updates)
            array = np.where(kept, array, array.dtype.type(0))
        return array


@register_pass("snip_scores")
class SnipScores(Pass):
    """Scores need the reduced gradients, and the weights from before the update."""

    phase = "fuse"
    sections = (f"{SECTION}.sparse_pruning",)
    requires = ("compression", "update")

    def enabled(self, mesh: Mesh) -> bool:
        shared = self.config.shared_parameters
        return bool(shared.enabled and shared.method == "snip_momentum")

    def apply(self, graph: Graph, context: Context) -> Graph:
        rewriter = context.rewriter(graph)
        for op in rewriter:
            rewriter.keep(op)
            if op.kind == GRADIENT_NORMS.kind:
                rewriter.emit(SNIP_SCORES, _snip=context.decisions[_RECIPE].snip)
        return rewriter.finish()


def _owned(graph: Graph, context: Context, recipe: Recipe) -> dict[str, Variable]:
    """Masks and scores as variables. Those of topk are weights like any other."""
    trains = any(v.trainable for v in graph.variables.values())
    variables = {}
    for name, owned in recipe.owned.items():
        variables[name] = context.own(name, owned.shape, owned.dtype, owned.initial)
        if owned.trained_as:
            variables[name] = replace(variables[name], is_weight=True, trainable=trains)
            if context.optimizer:
                context.optimizer.train_like(name, owned.trained_as)
    return variables


def _treated(rewriter: Rewriter, name: str, treatment: Treatment, variables: dict[str, Variable]) -> Value:
    value, rounding = variables[name].value, treatment.rounding
    if rounding and rounding.in_forward:
        shown = {"weight": name, "bits": rounding.target_bits, "offset": rounding.offset}
        value = rewriter.emit(ROUND, [value], [value.like()], **shown, _rounding=rounding).result
    for mask in treatment.masks:
        if not mask.implied:
            made = rewriter.emit(MASK, [variables[mask.source].value], [Value(mask.shape, value.dtype)], _mask=mask)
            value = rewriter.call(paddle.multiply, value, made.result)
    return value


def _overwrite(state: State, name: str, whole: Any) -> None:
    if bucket_state := state.bucket_state_of(name):
        for slot in {"param", bucket_state.exact}:
            bucket_state.fill(slot, name, state.part(name, whole))
    elif name not in state.bucket_of:
        tensors.assign(state.value(name), whole)


def _magnitudes(weight: np.ndarray, mask: Mask) -> np.ndarray:
    """The l1 norm of each unit."""
    across = tuple(axis for axis, size in enumerate(mask.shape) if size == 1)
    return mask.collect(np.abs(weight).sum(across, "float64"))
