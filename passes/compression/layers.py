"""Layer reduction: the student is the model that was given, with only some of its repeated layers."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

from autostrategy.backend.capture.model import Model
from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.errors import StrategyError
from autostrategy.graph import Graph, Mesh, Op, Value, name_patterns
from autostrategy.graph.analysis import dce, downstream, from_batch
from autostrategy.graph.ir import Call

_FIELD = "compression_training.layer_reduction"


@register_pass("layer_reduction")
class LayerReduction(Pass):
    sections = (_FIELD,)
    provides = ("compression", "kept_layers")

    def enabled(self, mesh: Mesh) -> bool:
        return bool(self.config.enabled)

    def adopt(self, model: Model, context: Context) -> None:
        dropped = self._dropped([*model.keys, *model.dropped], context)
        model.drop([key for key in model.keys if name_patterns.within(key, dropped)])
        if self.config.other_module_name:
            context.no_effect(f"{_FIELD}.other_module_name", "the student keeps every layer outside the repeated ones")

    def _dropped(self, keys: Collection[str], context: Context) -> set[str]:
        """The paths of the layers that go."""
        config = self.config
        lists = [(key[: m.start()], int(m[1])) for key in keys for m in re.finditer(r"(?:^|\.)(\d+)(?=\.)", key)]
        sizes = Counter(path for path, _ in lists)
        prefix = config.module_name_prefix
        prefix = max(sizes, key=sizes.__getitem__, default="") if prefix is None else prefix.rstrip(".")
        numbers = sorted({number for path, number in lists if path == prefix})
        if not numbers:
            known = ", ".join(repr(path) for path, _ in sizes.most_common(4))
            raise StrategyError(
                f"{context.where(f'{_FIELD}.module_name_prefix')}: {prefix!r} holds no numbered layers; "
                + (f"the model's lists are {known}" if known else "pass auto.Engine a Layer that has a LayerList")
            )
        kept, count = list(config.teacher_layer), config.keep_number_layer
        if not kept and count > len(numbers):
            raise StrategyError(
                f"{context.where(f'{_FIELD}.keep_number_layer')}: the model has only {len(numbers)} layers; lower it"
            )
        kept = kept or [numbers[(n + 1) * len(numbers) // count - 1] for n in range(count)]
        if kept != sorted(set(kept) & set(numbers)):
            raise StrategyError(
                f"{context.where(f'{_FIELD}.teacher_layer')}: {kept} is not a choice from the layers {numbers} of "
                f"{prefix or 'the model'}; list each layer once, in rising order"
            )
        return {f"{prefix}.{number}".lstrip(".") for number in numbers if number not in kept}

    def apply(self, graph: Graph, context: Context) -> Graph:
        model = context.model
        dropped = self._dropped([*model.keys, *model.dropped] if model else graph.variables, context)
        calls: dict[Call, list[Op]] = defaultdict(list)
        for op in graph.ops:
            if call := next((call for call in op.scope if name_patterns.within(call.path, dropped)), None):
                calls[call].append(op)
        weights = (variable.value for variable in graph.variables.values() if variable.is_weight)
        learnt, batched = downstream(graph.ops, weights), from_batch(graph)
        rewriter, place = context.rewriter(graph), context.where(f"{_FIELD}.teacher_layer")
        for call, ops in calls.items():
            for result, source in _bypass(graph, ops, batched, learnt).items():
                if source is None:
                    raise StrategyError(
                        f"{place}: {call.path} cannot be left out, as it has no input like its result "
                        f"{result.dtype}{list(result.shape)}; keep that layer"
                    )
                rewriter.replace(result, rewriter.current(source))
        gone = {op for ops in calls.values() for op in ops if op.effect}
        for op, original in zip(rewriter, graph.ops):
            if original not in gone:
                rewriter.keep(op)
        student = dce(rewriter.finish())
        shared = set(model.keys.values()) if model else set()
        lost = {name for name in graph.variables if name_patterns.within(name, dropped) and name not in shared}
        if read := next((name for name in sorted(lost) if graph.variables[name].value in student.users), None):
            raise StrategyError(f"{place}: {read} is used outside a call of its layer; keep that layer")
        return student.replace(variables={name: v for name, v in graph.variables.items() if name not in lost})

    def exported(self, graph: Graph, context: Context, metadata: dict[str, Any]) -> Graph:
        return self.apply(graph, context)


def _bypass(graph: Graph, ops: list[Op], batched: set[Value], learnt: set[Value]) -> dict[Value, Value | None]:
    """For each result of a layer's call, the input that takes its place: the first of its type, but no mask."""
    inside, made = set(ops), {value for op in ops for value in op.results}
    returned = {output.value for output in graph.outputs.values()}
    inputs = list(dict.fromkeys(value for op in ops for value in op.inputs if value in batched and value not in made))
    inputs.sort(key=lambda value: value not in learnt)
    found: dict[Value, Value | None] = {}
    for result in (value for op in ops for value in op.results if value in learnt):
        if result in returned or not inside.issuperset(graph.users.get(result, ())):
            alike = (value for value in inputs if (value.shape, value.dtype) == (result.shape, result.dtype))
            found[result] = next((value for value in alike if value not in found.values()), None)
    return found
