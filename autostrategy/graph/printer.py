"""Graphs as text that reads like Python."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from autostrategy.graph.dtypes import short
from autostrategy.graph.ir import Const, Feed, Graph, Meta, Op, Value
from autostrategy.graph.primitives.python import described
from autostrategy.graph.sharding import REPLICATED
from autostrategy.utils.terminal import show_name

_COMMENT_COLUMN = 72
_LONGEST_ATTRIBUTE = 60
_ADDED_IN_CHUNK = re.compile(r"\+.*[ #] (stage \d+(?:, chunk \d+)?)")


def show_type(value: Value | Meta) -> str:
    sharding = value.sharding if isinstance(value, Value) else REPLICATED
    dims = ["?" if size < 0 else str(size) for size in value.shape]
    for shard in sharding.shards:
        dims[shard.dim] += f"@{shard.mesh_axis}"
    remarks = [f"partial@{axis}" for axis in sharding.partial]
    if isinstance(value, Value):
        remarks += ["pending"] * value.pending + ["on host"] * value.on_host
    return " ".join([f"{short(value.dtype)}[{', '.join(dims)}]", *remarks])


def show_chunk(graph: Graph, chunk: int) -> str:
    """A chunk is named only where a stage has several."""
    schedule = graph.schedule
    return f"stage {schedule.owner(chunk)}" + f", chunk {chunk}" * (schedule.virtual > 1)


def chunk_starts(diff: Sequence[str]) -> dict[int, str]:
    """The index of each chunk's first added line in a diff of printed graphs, with the chunk as it is shown."""
    starts: dict[str, int] = {}
    for index, line in enumerate(diff):
        if found := _ADDED_IN_CHUNK.fullmatch(line):
            starts.setdefault(found[1], index)
    return {index: chunk for chunk, index in starts.items()}


def _feed_name(feed: Feed) -> str:
    number = str(feed.number) if feed.kind in ("batch", "seed") else ""
    return feed.kind + number + "".join(f"_{axis}" for axis in feed.axes) + "_whole" * feed.whole


class Printer:
    """A value keeps its name in every graph that one printer shows, so that two graphs can be compared."""

    def __init__(self) -> None:
        self._names: dict[Value, str] = {}
        self._counts: Counter[str] = Counter()

    def graph(self, graph: Graph) -> list[str]:
        outputs = [f"{show_name(name)} = {self.name(graph, output.value)}" for name, output in graph.outputs.items()]
        return [*self.ops(graph, graph.ops), *(f"return {line}" for line in outputs)]

    def ops(self, graph: Graph, ops: Iterable[Op]) -> list[str]:
        return [self.op(graph, op) for op in ops]

    def op(self, graph: Graph, op: Op) -> str:
        args = [self._arg(graph, arg) for arg in op.args]
        while args and args[-1] == "None":
            args.pop()
        # Paddle's ops have many flags; one that is off says nothing.
        shown = {key: value for key, value in {**op.attrs, **described(op)}.items() if _worth_showing(key, value)}
        args += [f"{key}={_attribute(value)}" for key, value in shown.items()]
        if op.seed is not None:
            args.append(f"seed={self.name(graph, op.seed)}")
        code = f"{op.kind}({', '.join(args)})"
        if op.results:
            code = f"{', '.join(self.name(graph, value) for value in op.results)} = {code}"
        remarks = [show_type(op.result) if op.results else "", show_name(op.layer)]
        remarks.append(op.origin and f"<{show_name(op.origin)}>")
        if graph.schedule.chunks > 1 and op.role != "update":
            remarks.append(show_chunk(graph, op.stage))
        comment = "  ".join(filter(None, remarks))
        return f"{code:<{_COMMENT_COLUMN}}  # {comment}" if comment else code

    def name(self, graph: Graph, value: Value) -> str:
        if value in graph.names:
            return show_name(graph.names[value])
        if value in graph.feeds:
            return _feed_name(graph.feeds[value])
        if value not in self._names:
            self._name_in_order(graph)
        return self._names[value]

    def _name_in_order(self, graph: Graph) -> None:
        for op in graph.ops:
            prefix = "v" if op.role == "forward" else "g"
            for value in op.results:
                if value not in self._names:
                    self._names[value] = f"{prefix}{self._counts[prefix]}"
                    self._counts[prefix] += 1

    def _arg(self, graph: Graph, arg: Any) -> str:
        if isinstance(arg, Value):
            return self.name(graph, arg)
        if isinstance(arg, Const):
            return _attribute(arg.value)
        if isinstance(arg, Meta):
            return show_type(arg)
        if isinstance(arg, tuple):
            return f"[{', '.join(self._arg(graph, item) for item in arg)}]"
        return "None"


def _worth_showing(key: str, value: Any) -> bool:
    hidden = key.startswith("_") or key == "place" or callable(value)
    return not hidden and value is not False and value is not None and value not in ([], (), "")


def _attribute(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, list | tuple):
        text = f"[{', '.join(map(_attribute, value[:_LONGEST_ATTRIBUTE]))}]"
        return text if len(text) <= _LONGEST_ATTRIBUTE else f"[{len(value)} values]"
    return show_name(value)
