"""From a config's files, bases first, to the one tree that its own tool would read."""

from functools import reduce

from autostrategy.strategy import formats
from autostrategy.strategy.tree import Node, Problems, located

_REPEATED = "set more than once; the last value counts"


def joined(name: str, layers: list[Node], problems: Problems, notes: list[str]) -> Node:
    """The tree of a config in the format `name`. Adds to `notes` what was set twice."""
    for layer in layers:
        notes += [located(place, key, _REPEATED) for place, key in problems.excuse_duplicates(layer.place.source)]
        if name in formats.TAGGED:
            problems.excuse_tags(layer.place.source)
    return reduce(_merged, (_tidied(_unwrapped(layer, notes), name, problems) for layer in layers))


def _unwrapped(layer: Node, notes: list[str]) -> Node:
    entries: dict[str, Node] = {}
    for key, node in formats.unwrapped(layer):
        if key in entries and entries[key].plain() != node.plain():
            notes.append(located(node.place, key, _REPEATED))
        entries[key] = node
    entries.pop(formats.DETECTION_BASE, None)
    return Node(entries, layer.place)


def _tidied(node: Node, name: str, problems: Problems) -> Node:
    """`node` without comments posing as keys, or spaces around keys."""
    if not isinstance(node.value, dict):
        return node
    entries: dict[str, Node] = {}
    for written, child in node.value.items():
        key = written.strip().replace("-", "_") if name == formats.NEOX else written.strip()
        if key in entries:
            problems.add(child.place, written, f'duplicate of "{key}"; keep only one')
        elif not (key.startswith(("#", "//")) or key.lstrip("_$").lower().startswith("comment")):
            entries[key] = _tidied(child, name, problems)
    return Node(entries, node.place)


def _merged(base: Node, own: Node) -> Node:
    if not (isinstance(base.value, dict) and isinstance(own.value, dict)):
        return own
    entries = dict(own.value)
    if not entries.pop("_inherited_", Node(True, own.place)).value:  # PaddleFleetX's way to drop a base's section
        return Node(entries, own.place)
    both = {key: _merged(base.value[key], node) for key, node in entries.items() if key in base.value}
    return Node(base.value | entries | both, own.place)
