"""Finding attention: a product, a scale and masks, a softmax, dropout and another product."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from autostrategy.graph import Graph, Op, Value
from autostrategy.graph.ir import flatten
from autostrategy.graph.seeds import is_random

from ..activations import is_last_axis
from ..base import Facts
from ..patterns import kind_of, region
from .narrowing import number_in

_PRODUCTS = ("matmul", "bmm", "einsum")
_LAYOUTS = ("cast", "assign", "reshape", "flatten", "unsqueeze", "squeeze")
_READS_SHAPE = ("full_like", "shape", "shape64")
# The operands through which the scores may pass.
_SCORES = {"add": (0, 1), "multiply": (0, 1), "where": (1, 2)} | dict.fromkeys(
    ("subtract", "scale", "divide", "masked_fill", *_LAYOUTS), (0,)
)
_LONGEST = 24  # of the paths between a softmax and its products
_BY_POSITION = (0, 2, 1, 3)


class UnfusableError(Exception):
    """Its text completes "attention is not fused, as"."""


class Oriented(NamedTuple):
    """A tensor with its axes in the order batch, heads, positions, features. One of three axes has no heads."""

    value: Value
    order: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape[axis] for axis in self.order)


@dataclass(frozen=True)
class Attention:
    root: Op  # it defines `out`
    q: Oriented
    k: Oriented
    v: Oriented
    out: Oriented
    shape: tuple[int, ...]  # of the scores where they are masked
    scale: float
    steps: Sequence[Op] = ()  # from the product to the masked scores
    bias: Value | None = None  # the mask of an op that is fused already
    causal: bool = False  # likewise
    dropout: float = 0.0
    seed: Value | None = None


def is_attention(op: Op, graph: Graph) -> bool:
    """Whether it is a softmax between two batched products, be it one that can be fused or not."""

    def earlier(item: Op) -> list[Op]:
        return [graph.producers[value] for value in item.inputs if value in graph.producers]

    def reaches(neighbours: Any) -> bool:
        front = {op}
        for _ in range(_LONGEST):
            front = {near for item in front for near in neighbours(item) if near.results and not near.primitive}
            if any(item.kind in _PRODUCTS and all(len(v.shape) > 2 for v in item.inputs) for item in front):
                return True
            front = {item for item in front if item.kind not in _PRODUCTS and item.result.numel >= op.result.numel // 2}
        return False

    is_softmax = kind_of(op) == "softmax" and len(op.result.shape) > 2
    return is_softmax and reaches(earlier) and reaches(lambda item: graph.users.get(item.result, ()))


def written_out(softmax: Op, facts: Facts) -> Attention:
    graph, weights = facts.graph, softmax.result
    if not weights.is_static or len(weights.shape) > 4 or not is_last_axis(softmax.attrs["axis"], weights):
        raise UnfusableError("its softmax is not over the last of three or four axes of known size")
    product, *steps = _scores(softmax, graph)
    *after, root = _mixing(softmax, facts)
    path = [product, *steps, softmax, *after, root]
    for op in path[:-1]:
        _only_reader(op, facts)
        if region(op) != region(root):
            raise UnfusableError("it spans pipeline stages or recomputed segments")
    while steps and kind_of(steps[-1]) in _LAYOUTS:
        steps.pop()
    shape = (steps or [product])[-1].result.shape
    if len(shape) not in (3, 4):
        raise UnfusableError("its scores do not have three or four axes")
    q, k = _factors(product)
    v, out = _values(root, path[-2].result)
    dropouts = [op for op in after if op.kind == "dropout" and not op.attrs["is_test"]]
    rate, seed = (dropouts[0].args[2].value, dropouts[0].seed) if dropouts else (0.0, None)
    if len(dropouts) > 1 or rate >= 1:
        raise UnfusableError("its dropout is not one that the kernel has")
    scale = math.prod(_factor(op, before.result, graph) for before, op in zip(path, steps))
    return Attention(root, q, k, v, out, shape, scale, (product, *steps), dropout=rate, seed=seed)


def already_fused(op: Op, facts: Facts) -> Attention | None:
    """The model's own fused op, where a faster one or a smaller mask may serve."""
    if op.kind == "memory_efficient_attention" and not any(op.args[4:8]):
        bias, rate, scale = op.args[3], op.attrs["dropout_p"], op.attrs["scale"]
    elif op.kind == "flash_attn" and op.args[3] is None and op.args[4] is not None and not op.attrs["rng_name"]:
        bias, rate, scale = op.args[4], op.attrs["dropout"], 0
    else:
        return None
    if any(value in facts.graph.users or value in facts.returned for value in op.results[1:]):
        return None
    q, k, v, out = (Oriented(value, _BY_POSITION) for value in (*op.args[:3], op.result))
    shape, causal = (*q.shape[:3], k.shape[2]), op.attrs["causal"]
    if not all(value.is_static for value in op.inputs) or (causal and (bias or shape[2] != shape[3])):
        return None
    scale, rate = scale if scale > 0 else q.shape[3] ** -0.5, 0.0 if op.attrs["is_test"] else rate
    return Attention(op, q, k, v, out, shape, scale, bias=bias, causal=causal, dropout=rate, seed=op.seed)


def _keeps_pairs(op: Op, source: Value) -> bool:
    """Whether each pair of a query and a key stays where it is."""
    is_layout = kind_of(op) in _LAYOUTS
    return source.shape[-2:] == op.result.shape[-2:] and (is_layout or source.shape == op.result.shape)


def _scores(softmax: Op, graph: Graph) -> list[Op]:
    """The ops that lead to the softmax, from the product on."""
    obstacles: list[Op] = []

    def paths(value: Value, length: int) -> Iterator[list[Op]]:
        if (op := graph.producers.get(value)) is None or length > _LONGEST:
            return
        if op.kind in _PRODUCTS:
            yield [op]
        elif op.primitive or kind_of(op) not in _SCORES:
            obstacles.append(op)
        else:
            for source in (op.args[index] for index in _SCORES[kind_of(op)]):
                if type(source) is Value and _keeps_pairs(op, source):
                    yield from ([*path, op] for path in paths(source, length + 1))

    if found := next(paths(softmax.args[0], 0), None):
        return found
    kind = next((kind_of(op) for op in obstacles if op.kind != "full_like"), "a change of shape")
    raise UnfusableError(f"its scores pass through {kind}, and the kernel only scales and masks them")


def _only_reader(op: Op, facts: Facts) -> Op:
    users = (user for value in op.results for user in facts.graph.users.get(value, ()))
    readers = [user for user in users if user.kind not in _READS_SHAPE for arg in user.inputs if arg in op.results]
    if len(readers) != 1 or not facts.returned.isdisjoint(op.results):
        raise UnfusableError("its scores or weights are returned or read elsewhere, and the kernel stores none")
    return readers[0]


def _mixing(softmax: Op, facts: Facts) -> list[Op]:
    """The ops that follow the softmax, up to the product with the values."""
    path = [softmax]
    while (op := _only_reader(path[-1], facts)).kind not in _PRODUCTS:
        if not (kind_of(op) in _LAYOUTS or _is_plain_dropout(op)) or not _keeps_pairs(op, path[-1].result):
            raise UnfusableError(f"its weights pass through {kind_of(op)} in a way that the kernel does not have")
        path.append(op)
    return [*path[1:], op]


def _is_plain_dropout(op: Op) -> bool:
    if op.kind != "dropout" or op.attrs["mode"] != "upscale_in_train":
        return False
    return op.args[1] is None and type(op.args[2]) is not Value and (op.attrs["is_test"] or is_random(op))


def _factor(op: Op, scores: Value, graph: Graph) -> float:
    """By which a step multiplies the scores."""
    if kind_of(op) not in ("scale", "multiply", "divide"):
        return 1.0
    factor = number_in(op.args[1] if op.args[0] is scores else op.args[0], graph.producers)
    if factor is None or not 0 < factor < math.inf:
        raise UnfusableError("its scores are scaled by a tensor, or by a number that is not positive")
    return 1 / factor if kind_of(op) == "divide" else factor


def _letters(product: Op) -> tuple[list[tuple[Value, str]], str]:
    """A product's operands and result, as einsum names their axes."""
    operands = list(flatten(product.args))
    if product.kind == "einsum":
        given, _, out = product.attrs["equation"].replace(" ", "").partition("->")
        names = given.split(",")
    else:
        lead = "bh"[: len(product.result.shape) - 2]
        turned = [-1 if product.attrs.get(f"transpose_{name}") else 1 for name in "xy"]
        names, out = [lead + "mk"[:: turned[0]], lead + "kn"[:: turned[1]]], lead + "mn"
    sizes = {len(out), *map(len, names), *(len(value.shape) for value in (*operands, product.result))}
    if len(operands) != 2 or sizes not in ({3}, {4}) or not all(value.is_static for value in operands):
        raise UnfusableError("its products are not of two tensors with three or four axes of known size")
    return list(zip(operands, names)), out


def _oriented(value: Value, letters: str, wanted: str) -> Oriented:
    if sorted(letters) != sorted(set(wanted)):
        raise UnfusableError("its products do not pair queries with keys, and weights with values")
    return Oriented(value, tuple(map(letters.index, wanted)))


def _factors(product: Op) -> tuple[Oriented, Oriented]:
    operands, out = _letters(product)
    q, k = operands if out[-2] in operands[0][1] else operands[::-1]
    feature = "".join(set(q[1]) - set(out))
    return _oriented(*q, out[:-1] + feature), _oriented(*k, out[:-2] + out[-1] + feature)


def _values(product: Op, weights: Value) -> tuple[Oriented, Oriented]:
    operands, out = _letters(product)
    (_, pairs), v = operands if operands[0][0] is weights else operands[::-1]
    feature = "".join(set(v[1]) - set(pairs))
    return _oriented(*v, pairs[:-2] + pairs[-1] + feature), _oriented(product.result, out, pairs[:-1] + feature)
