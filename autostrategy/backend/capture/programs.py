"""Reading the program of a static script."""

import re
from collections.abc import Hashable, Sequence
from typing import Any

import paddle

from autostrategy.backend.capture import marks
from autostrategy.backend.capture.model import Model, Scope, ancestry, state_sources
from autostrategy.backend.capture.shapes import specialize
from autostrategy.backend.capture.specs import Spec
from autostrategy.backend.state.scope import ScopeWeight
from autostrategy.errors import ModelError
from autostrategy.graph import Graph
from autostrategy.graph.analysis import dce
from autostrategy.graph.ir import Call


class ProgramModel(Model):
    """A static script's program. `fetches` holds the values that the user has asked for, by output name."""

    declares_sizes = True

    def __init__(self, loss: Any) -> None:
        super().__init__()
        self._program = loss.block.program
        self.fetches = {"loss": loss}
        self._numbers: dict[str, int] = {}
        self._declared: dict[tuple[str, ...], dict[str, Any]] = {}
        ops = self._program.global_block().ops
        for source in sorted(state_sources(ops), key=lambda source: source.get_defining_op().id()):
            self.weights[source.name] = ScopeWeight(source.name, source, self._startup)
            if self.weights[source.name].is_parameter:
                self.keys[source.name] = source.name
        self._startup.find()

    def declared(self) -> dict[str, Any]:
        """The data that the fetches depend on, by name."""
        key = tuple(self.fetches)
        if key not in self._declared:
            data = (op.result(0) for op in self._needed() if op.name() == "pd_op.data")
            self._declared[key] = {source.name: source for source in data if source.name not in self.weights}
        return self._declared[key]

    def find(self, item: Any) -> Any:
        """The value that an item of a fetch list means."""
        block = self._program.global_block()
        if isinstance(item, paddle.pir.Value) and item.block == block:
            return item
        if isinstance(item, str):
            for value in (value for op in block.ops for value in op.results()):
                if value.initialized() and value.has_name and value.name == item:
                    return value
        raise ModelError(f"fetch_list holds {item!r}, which is not in the loss's program; pass one of its values")

    def weight_of(self, value: Any) -> str | None:
        is_state = value.get_defining_op().name() in ("builtin.parameter", "pd_op.data")
        return value.name if is_state and value.name in self.weights else None

    def fetch(self, values: Sequence[Any]) -> list[str]:
        """Make these the outputs, beside the loss. Returns their names."""
        loss = self.fetches["loss"]
        numbers = [self._numbers.setdefault(value.id, len(self._numbers)) for value in values]
        names = ["loss" if value.is_same(loss) else f"fetch:item{n}" for value, n in zip(values, numbers)]
        self.fetches = {"loss": loss, **dict(zip(names, values))}
        return names

    def _needed(self) -> list[Any]:
        ops = self._program.global_block().ops
        roots = {value.get_defining_op().id() for value in self.fetches.values()}
        # An op that works in place matters even if nothing reads its results.
        others = {op.id() for op in ops if not op.name().endswith("_") and not op.has_attr(marks.MARKS)}
        wanted = {op.id() for op in ancestry(ops, others - roots)}
        return [op for op in ops if op.id() in wanted or _splits_one_of(op, wanted)]

    def condition(self) -> Hashable:
        return super().condition(), tuple(self.fetches)

    def trace(self, mode: str, specs: Sequence[Spec], example: Any = None, view: Any = None) -> Graph:
        state = [(weight.param, weight) for weight in self.weights.values()]
        feeds = list(self.declared().values())
        graph = self._lift(self._needed(), state, feeds, self.fetches, _named_scopes())
        for source, value, spec in zip(feeds, graph.feeds, specs):
            fits = len(value.shape) == len(spec.shape)
            if not fits or any(size not in (-1, given) for size, given in zip(value.shape, spec.shape)):
                open_batch = f", or as {[-1, *spec.shape[1:]]} for any batch size" if spec.has_rows else ""
                raise ModelError(
                    f"{source.name!r} is declared with shape {list(value.shape)}, but a micro-batch has shape "
                    f"{list(spec.shape)}; declare it as {list(spec.shape)}{open_batch}"
                )
        return specialize(dce(graph), {value: spec.shape for value, spec in zip(graph.feeds, specs)})


def _splits_one_of(op: Any, ids: set[int]) -> bool:
    return op.name() == "builtin.split" and op.operand_source(0).get_defining_op().id() in ids


def _named_scopes() -> Scope:
    """Layers that a static script calls leave a path of class names, such as /GPT/Block_1/Linear/."""
    calls: dict[str, Call] = {}

    def scope(op: Any) -> tuple[Call, ...]:
        parts = op.str_attr("struct_name").strip("/").split("/") if op.has_attr("struct_name") else []
        paths = [".".join(parts[: index + 1]) for index, part in enumerate(parts) if part]
        return tuple(
            calls.setdefault(path, Call(path, re.sub(r"_\d+$", "", part), len(calls)))
            for path, part in zip(paths, parts)
        )

    return scope
