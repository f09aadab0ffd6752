"""Putting a batch's nest together again, around the tensors that a graph is fed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from autostrategy.backend.capture.encoded import Encoded, LazyDict
from autostrategy.backend.capture.specs import ARGS, LABELS, Kind, Spec, Step, feed_order

_Leaf = tuple[tuple[Step, ...], Any]


class Held:
    """A constant of any class, which equals only itself."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Held) and other.value is self.value


class Arguments(NamedTuple):
    args: Sequence[Any] = ()
    kwargs: Any = None
    labels: Sequence[Any] = ()


def rebuilt(specs: Sequence[Spec], tensors: Sequence[Any]) -> Arguments:
    """In new containers, since models write to their batch."""
    fed = dict(zip(feed_order(specs), tensors))
    found: list[_Leaf] = []
    for index, spec in enumerate(specs):
        path = spec.path or (LABELS if spec.is_label else ARGS, Step(list, index))
        if Step(list, None) not in path:
            found.append((path, _leaf(spec, fed.get((index, None)), None if spec.has_rows else 0)))
            continue
        at = path.index(Step(list, None))
        if spec.shape[0] < 0:  # with an open batch size the list has no length
            continue
        for sample in range(spec.shape[0]):
            leaf = _leaf(spec, fed[index, sample if spec.kind is Kind.RAGGED else None], sample)
            found.append(((*path[:at], Step(list, sample), *path[at + 1 :]), leaf))
    return Arguments(**_nest(found))


def _leaf(spec: Spec, tensor: Any, row: int | None) -> Any:
    if spec.kind is Kind.ENCODED:
        return Encoded(tensor, row)
    if spec.kind is not Kind.CONSTANT:
        return tensor
    if isinstance(spec.value, Held):
        return spec.value.value
    return {"list": [], "dict": {}}.get(spec.dtype, spec.value)


def _nest(found: Sequence[_Leaf]) -> Any:
    if not found[0][0]:
        return found[0][1]
    container = found[0][0][0].container
    groups: dict[Any, list[_Leaf]] = {}
    for path, leaf in found:
        groups.setdefault(path[0].key, []).append((path[1:], leaf))
    items = {key: _nest(group) for key, group in groups.items()}
    if container is dict:
        return LazyDict(items) if any(isinstance(item, Encoded) for item in items.values()) else items
    items = LazyDict(items)
    return container(items.values()) if container in (list, tuple) else container(**items)
