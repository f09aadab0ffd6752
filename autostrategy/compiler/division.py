"""Whether a batch can be divided by sample, where its shapes leave that in doubt."""

from collections.abc import Callable

from autostrategy.backend.capture.specs import Doubt, feed_order
from autostrategy.compiler.request import Request
from autostrategy.errors import ModelError
from autostrategy.graph import Graph, Op
from autostrategy.graph.analysis import downstream
from autostrategy.graph.ops import Trait, has

_PRODUCTS = ("matmul", "linear", "linear_v2", "einsum", "where")


def obstacle(request: Request, trace: Callable[[Request], Graph]) -> str | None:
    """What keeps the batch of `request` whole, if anything does."""
    doubt = max(spec.doubt for spec in request.specs)
    if doubt is Doubt.NONE or request.samples == 1:
        return None
    if doubt is Doubt.OPAQUE:
        return "it holds an object that is no array, or a list of arrays that may or may not have an item per sample"
    doubled = _traced(request.sized(2 * request.samples), trace)
    if doubled is not None and doubt is Doubt.COINCIDENCE:
        return None
    if (graph := _traced(request, trace)) is None:
        # The model may be written for a micro-batch. Otherwise the compiler says what is wrong with the whole one.
        return None if doubt is Doubt.COINCIDENCE else "its arrays differ in length"
    if doubled is None:
        return "the model fails for another number of samples, so not all of its arrays count them in their first axis"
    if op := _pairing(request, graph, doubled):
        return f"its arrays differ in length, and {op.kind} in {op.source or 'the model'} may pair their rows"
    return None


def _traced(request: Request, trace: Callable[[Request], Graph]) -> Graph | None:
    try:
        return trace(request.undoubted())
    except ModelError:
        return None


def _pairing(request: Request, graph: Graph, doubled: Graph) -> Op | None:
    """The first op by which a sample's place in the batch could choose its part of an array of another length."""
    # Importing that package registers passes, which loads every plugin, and some of those import the compiler.
    from autostrategy.compiler.training.batch.rows import Rows

    rows = Rows(graph, doubled)
    of_samples = downstream(graph.ops, (value for value in graph.feeds if value in rows))
    specs = [request.specs[index] for index, _ in feed_order(request.specs)]
    apart = {value for value, feed in graph.feeds.items() if specs[feed.number].doubt is Doubt.LENGTH}
    for op in graph.ops:
        if not rows.crossed.isdisjoint(op.results):
            return op
        if apart.isdisjoint(op.inputs) or not op.results:
            continue
        if not any(value in rows for value in (*op.inputs, *op.results)):
            if op.result.numel != 1 and any(value in of_samples for value in op.inputs):
                return op  # what was summed over was not the samples, but such as the time
            apart.update(op.results)
        elif not any(value in rows for value in op.inputs) or not (has(op, Trait.ARITHMETIC) or op.kind in _PRODUCTS):
            return op
        elif not all(value.is_float for value in apart.intersection(op.inputs)):
            return op  # such as the number of the sample that each box belongs to
    return None
