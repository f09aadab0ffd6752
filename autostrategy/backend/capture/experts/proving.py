"""Tracing again until each branch that was taken for a skip of idle experts has been shown to be one."""

from collections.abc import Callable, Iterator

from autostrategy.backend.capture.experts.skipping import skipped_weights
from autostrategy.backend.capture.ladder import Cause
from autostrategy.errors import ModelError
from autostrategy.graph import Graph
from autostrategy.graph.name_patterns import within
from autostrategy.graph.primitives.python import regions_of

_DOES_MORE = "which way it goes depends on a count of rows, and one way does more than skip an expert"


def with_all_experts(graph: Graph, trace: Callable[[], Graph]) -> Graph:
    """A call with any other such branch runs eagerly. `graph` is what `trace` has just given."""
    ladder = graph.assumes.ladder
    while line := next((line for line in graph.assumes.busy if line not in ladder.skipping), None):
        ladder.idle_line = line
        try:
            names = skipped_weights(graph, trace())
        except ModelError:
            names = None
        finally:
            ladder.idle_line = ""
        if names is None:
            ladder.widen(graph.assumes.busy[line].sites, Cause(line, _DOES_MORE))
        else:
            ladder.skipping[line] = names
        graph = trace() if graph.assumes.is_outdated else graph
    skipped = (name for line in graph.assumes.busy for name in ladder.skipping[line])
    graph.assumes.skippable = frozenset((*skipped, *_called_by_regions(graph)))
    return graph


def _called_by_regions(graph: Graph) -> Iterator[str]:
    """The weights that nothing reads but the experts that a region calls."""
    for part in (part for region in regions_of(graph) for part in region.parts if part.experts):
        for layer, names in zip(part.experts.listed.members, part.experts.weights):
            path = [part.region.model.layers[id(layer)][0]]
            readers = {
                name: graph.users.get(graph.variables[name].value, ()) for name in names if name in graph.variables
            }
            yield from (name for name, ops in readers.items() if all(within(op.layer, path) for op in ops))
