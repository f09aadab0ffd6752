"""The pass that chooses the types of ops and weights, and the loss scale."""

from dataclasses import replace

from autostrategy.backend.capture.autocast import NO_CAST
from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.errors import StrategyError
from autostrategy.graph import Graph, LossScaling, Op, name_patterns
from autostrategy.graph.annotation import GUARDED
from autostrategy.graph.ir import flatten
from autostrategy.graph.primitives.python import lines_with_products
from autostrategy.strategy.execution import AmpConfig

from .casts import WIDE, Casts, held_wide, low_ports
from .lists import lists_for
from .positions import positional_ops

_GUARDS = {"float16": "use_fp16_guard", "bfloat16": "use_bf16_guard"}
_DYNAMICS = ("incr_every_n_steps", "decr_every_n_nan_or_inf", "incr_ratio", "decr_ratio")


@register_pass("amp")
class MixedPrecision(Pass):
    phase = "numerics"
    sections = ("amp",)
    after = ("compression", "master_weights")
    provides = ("low_precision",)

    def apply(self, graph: Graph, context: Context) -> Graph:
        config = self.config
        lists = lists_for(config, graph, context)
        held = held_wide(graph, lists) | self._unguarded(graph, context) | self._named(graph, context)
        held |= {op for op in graph.ops if NO_CAST in op.marks} | positional_ops(graph, _frozen(context))
        low = [] if config.level == "o1" else context.decide("amp weights", lambda: _low_weights(graph, held))
        weights = {name: graph.variables[name] for name in low if name in graph.variables}
        # Any other stays in float32 and is cast for each use, as it may be trained next and has no master.
        fixed = context.decide("amp fixed weights", lambda: _never_trained(context))
        stored = {v.value: v.value.like(dtype=config.dtype) for n, v in weights.items() if v.trainable or n in fixed}
        rewriter = context.rewriter(graph)
        Casts(rewriter, config.dtype, lists, config.use_promote, held, {v.value for v in weights.values()}, stored)
        variables = {name: replace(v, value=stored.get(v.value, v.value)) for name, v in graph.variables.items()}
        if config.use_master_grad and config.level == "o1":
            context.no_effect("amp.use_master_grad", "under o1 gradients are float32")
        for line in lines_with_products(graph):
            context.note(f"amp: {line}: the eager region here computes its products in float32")
        masters = config.level == "o2" or (config.level == "o1" and graph.storage.masters)
        return rewriter.finish(variables=variables).with_storage(
            masters=masters, master_grads=config.use_master_grad, scaling=_scaling(config, context)
        )

    def _unguarded(self, graph: Graph, context: Context) -> set[Op]:
        own = _GUARDS[self.config.dtype]
        for field in _GUARDS.values():
            if field != own and getattr(self.config, field):
                context.no_effect(f"amp.{field}", f"amp.dtype is {self.config.dtype}")
        is_marked = context.decide("amp guards", lambda: any(GUARDED in op.marks for op in graph.ops))
        if not getattr(self.config, own):
            if is_marked:
                context.note(f"auto.amp_guard in the model has no effect, as amp.{own} is off")
            return set()
        if not is_marked:
            raise StrategyError(
                f"{context.where(f'amp.{own}')}: no op was built inside `with auto.amp_guard():`; use that in place "
                "of Paddle's fp16_guard and bf16_guard, which leave no mark on a PIR program, or remove the setting"
            )
        return {op for op in graph.ops if GUARDED not in op.marks}

    def _named(self, graph: Graph, context: Context) -> set[Op]:
        """The ops of the layers that `custom_black_varnames` matches, and those that read a parameter that it does."""
        if not self.config.custom_black_varnames:
            return set()

        def look_up() -> set[str]:
            names = [*(name_patterns.layer_paths(graph) if name_patterns.has_layers(graph) else ()), *graph.variables]
            place = context.where("amp.custom_black_varnames")
            return set(name_patterns.select(self.config.custom_black_varnames, names, place, "layer or parameter"))

        found = context.decide("amp names", look_up)
        return {
            op
            for op in graph.ops
            if any(name_patterns.within(call.path, found) for call in op.scope)
            or any(graph.names.get(value) in found for value in op.inputs)
        }


def _frozen(context: Context) -> set[str]:
    return {name for name, weight in context.model.weights.items() if weight.frozen} if context.model else set()


def _never_trained(context: Context) -> set[str]:
    weights = context.model.weights if context.model else {}
    return {name for name in _frozen(context) - context.stepped if weights[name].can_return}


def _low_weights(graph: Graph, held: set[Op]) -> list[str]:
    """The weights that no op needs in float32."""
    needed = {arg for op in graph.ops for arg in flatten(op.args[0 if op in held else low_ports(op)[0] :])}
    read = graph.users.keys() - needed
    return [
        name
        for name, variable in graph.variables.items()
        if variable.is_weight and variable.value.dtype == WIDE and variable.value in read
    ]


def _scaling(config: AmpConfig, context: Context) -> LossScaling:
    default = AmpConfig()
    changed = [name for name in ("init_loss_scaling", *_DYNAMICS) if getattr(config, name) != getattr(default, name)]
    if not config.use_dynamic_loss_scaling:
        for field in (name for name in changed if name in _DYNAMICS):
            context.no_effect(f"amp.{field}", "amp.use_dynamic_loss_scaling is off")
    if config.dtype == "bfloat16" and not changed:
        if not config.use_dynamic_loss_scaling:
            reason = "bfloat16 has the range of float32, so its loss is not scaled"
            context.no_effect("amp.use_dynamic_loss_scaling", reason)
        return LossScaling()
    return LossScaling(
        config.init_loss_scaling,
        config.use_dynamic_loss_scaling,
        config.incr_every_n_steps,
        config.decr_every_n_nan_or_inf,
        config.incr_ratio,
        config.decr_ratio,
    )
