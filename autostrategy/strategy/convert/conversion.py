"""One conversion's books: which keys were read, what they became, and what to say of the rest.

Keys are dotted paths in the foreign config; fields are dotted names in the strategy.
"""

import difflib
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any

from pydantic import Field

from autostrategy.strategy.section import Section, value_type
from autostrategy.strategy.tree import Node, Place, Problems, from_python, located, nearest
from autostrategy.strategy.values import ValueType, show

Count = Annotated[int, Field(ge=1)]
Degree = Annotated[int, Field(ge=-1)]  # 0 and -1 are how other tools leave a degree unset
Amount = Annotated[float, Field(ge=0)]

_type = cache(ValueType)


def is_auto(node: Node | None) -> bool:
    return node is not None and isinstance(node.value, str) and node.value.strip().lower() == "auto"


class Conversion:
    def __init__(self, name: str, root: Node, schema: type[Section], problems: Problems) -> None:
        self.name, self.schema = name, schema
        self.result = Node({}, root.place)
        self._root = root
        self.problems = problems
        self._read: set[str] = set()
        self._listed: set[str] = set()
        self._remarks: dict[str, dict[str, Place]] = {}  # what is said, and of which keys
        self._included: list[Conversion] = []
        self.preface: list[str] = []  # notes on the files themselves

    def include(self, name: str, root: Node) -> "Conversion":
        """The conversion of a config in the format `name` that this one refers to, into the same strategy."""
        inner = Conversion(name, root, self.schema, self.problems)
        inner.result = self.result
        self._included.append(inner)
        return inner

    def node(self, key: str) -> Node | None:
        node, parts = self._root, key.split(".")
        for depth, part in enumerate(parts):
            if not isinstance(node.value, dict):
                if node.value not in (None, False) and not is_auto(node):
                    message = f'expected keys such as "{part}", got {show(node.plain())}'
                    self._refuse_once(node.place, ".".join(parts[:depth]), message)
                return None
            if part not in node.value:
                return None
            node = node.value[part]
        return node

    def peek(self, key: str) -> Node | None:
        """As `node`, for a key that the config need not have in this shape."""
        node: Node | None = self._root
        for part in key.split("."):
            node = node.value.get(part) if node and isinstance(node.value, dict) else None
        return node

    def first(self, *keys: str) -> str:
        """The spelling that the config uses, of several for one key."""
        self._listed.update(keys)
        present = [key for key in keys if self.peek(key)] or [keys[0]]
        for other in present[1:]:
            self.say(other, f"not converted: {present[0]} replaces it")
        return present[0]

    def read(self, key: str, hint: Any, default: Any = None) -> Any:
        """The value at `key` as a `hint`; `default` where it is absent, empty, "auto" or refused."""
        value = self._value(key, _type(hint))
        return default if value is None else value

    def copy(self, table: Mapping[str, str], within: str = "", into: str = "") -> None:
        """Give each field in `table` the value of its key, if that has one."""
        for key, field in table.items():
            key, field = _join(within, key), _join(into, field)
            value = self._value(key, value_type(*_owner(self.schema, field)))
            if value not in (None, []):
                self.put(field, value, key)

    def put(self, field: str, value: Any, key: str) -> None:
        """Set `field`, blaming `key`'s line for it. False is left out where it is the default."""
        owner, name = _owner(self.schema, field)
        if value is False and owner.model_fields[name].default is False:
            return
        place, section = self.place(key), self.result
        for part in field.split(".")[:-1]:
            section = section.value.setdefault(part, Node({}, place))
        section.value[name] = value if isinstance(value, Node) else from_python(value, place)

    def take(self, key: str, without: str = "") -> Node | None:
        """The whole tree at `key`, but for its "auto" values and the key `without`, for our own schema to check."""
        node = self.node(key)
        self._read.add(key)
        self._read.update(inner for inner, _ in _descendants(node, key))
        return self._pruned(node, key, without) if node and not is_auto(node) else None

    def got(self, field: str, default: Any = None) -> Any:
        """What `field` was set to so far."""
        node = self.result
        for part in field.split("."):
            if part not in node.value:
                return default
            node = node.value[part]
        return node.plain()

    def say(self, keys: str, text: str) -> None:
        """Note `text` for those of the space-separated `keys` that are there."""
        for key in keys.split():
            self._listed.add(key)
            if node := self.node(key):
                self._remarks.setdefault(text, {})[key] = node.place

    def skip(self, table: Mapping[str, str], within: str = "") -> None:
        """List keys as not converted, unless they were. `table` maps space-separated keys to the reason."""
        for keys, reason in table.items():
            for key in (_join(within, key) for key in keys.split()):
                if key not in self._read and key not in self._listed:
                    self.say(key, f"not converted: {reason}")

    def skip_rest(self, block: str, reason: str) -> None:
        """List what is left in `block`, a dotted key or "" for the top level."""
        node = self.node(block) if block else self._root
        for key, child in _children(node, block):
            if self._is_open(key) and not self._refused_as_typo(key, child, closed=False):
                self._listed.add(key)
                self._remarks.setdefault(f"not converted: {reason}", {})[key] = child.place

    def switched_on(self, block: str, switch: str = "enabled") -> bool:
        """Read the switch of `block`. If it is off, that accounts for the whole block."""
        key = f"{block}.{switch}"
        if self.read(key, bool, False):
            return True
        self.switched_off(block, key)
        return False

    def switched_off(self, block: str, switch: str) -> None:
        for key, child in _children(self.node(switch.rpartition(".")[0]), switch.rpartition(".")[0]):
            if self._is_open(key) and not self.node(switch):
                self._refused_as_typo(key, child, closed=False)
        inside = [key for key, _ in _descendants(self.node(block), block)]
        if any(self._is_open(key) for key in inside):
            self.say(block, "not converted: switched off")
        self._listed.update(inside)

    def refuse(self, key: str, message: str) -> None:
        self._refuse_once(self.place(key), key, message)

    def finish(self, reason: str, closed: bool = False) -> None:
        """Account for every key that is left. A `closed` format has few enough keys to suspect any near one."""
        unknown = [("", self._root)]
        for block, node in unknown:
            for key, child in _children(node, block):
                if self._has_known_keys(key) and not any(key in keys for keys in self._remarks.values()):
                    unknown.append((key, child))
                    if child.value and not isinstance(child.value, dict) and key not in self._read:
                        self._remarks.setdefault(f"not converted: {reason}", {})[key] = child.place
                elif self._is_open(key) and not self._refused_as_typo(key, child, closed):
                    bucket_of = self._homes(key.split(".")[-1])
                    why = f"{self.name} reads it only as {bucket_of[0]}" if closed and len(bucket_of) == 1 else reason
                    # In a long list of the script's own keys, one that the user relies on would go unseen.
                    suspects = {} if closed else _suspects(key, child)
                    self._remarks.setdefault(_SUSPECT, {}).update(suspects)
                    if key not in suspects:
                        self._remarks.setdefault(f"not converted: {why}", {})[key] = child.place

    def notes(self) -> list[str]:
        """One line for each remark, at the first of its keys."""
        lines = []
        for text, keys in self._remarks.items():
            if ordered := sorted(keys, key=lambda key: _order(keys[key])):
                lines.append((keys[ordered[0]], _abridged(ordered), text))
        own = [located(*line) for line in sorted(lines, key=lambda line: _order(line[0]))]
        return self.preface + own + [note for inner in self._included for note in inner.notes()]

    def _value(self, key: str, kind: ValueType) -> Any:
        self._read.add(key)
        node = self.node(key)
        if node is None or node.value is None:
            return None
        if is_auto(node):
            self.say(key, _AUTO)
            return None
        value, faults = kind.read(node)
        for place, message in faults:
            self._refuse_once(place, key, message)
        return value

    def _pruned(self, node: Node, key: str, without: str) -> Node:
        if not isinstance(node.value, dict):
            return node
        entries = {}
        for name, child in node.value.items():
            if is_auto(child):
                self._remarks.setdefault(_AUTO, {})[f"{key}.{name}"] = child.place
            elif f"{key}.{name}" != without:
                entries[name] = self._pruned(child, f"{key}.{name}", without)
        return Node(entries, node.place)

    def _homes(self, name: str) -> list[str]:
        """The keys and blocks called `name` that were looked for."""
        paths = [key.split(".") for key in self._read]
        return sorted({".".join(path[: path.index(name) + 1]) for path in paths if name in path})

    def _is_open(self, key: str) -> bool:
        return key not in self._read and key not in self._listed and not self._has_known_keys(key)

    def _has_known_keys(self, block: str) -> bool:
        return any(key.startswith(f"{block}.") for keys in (self._read, self._listed) for key in keys)

    def _refused_as_typo(self, key: str, node: Node, closed: bool) -> bool:
        block, _, name = key.rpartition(".")
        read = _names_in(block, self._read)
        near = [known for known in read + _names_in(block, self._listed) * closed if _is_typo(name, known)]
        if closed and not near:
            near = nearest(name, [known for known in read if not self.node(_join(block, known))], cutoff=0.8)
        if near:
            self._refuse_once(node.place, key, f'unknown {self.name} key; did you mean "{near[0]}"?')
        return bool(near)

    def place(self, key: str) -> Place:
        while key and not self.node(key):
            key = key.rpartition(".")[0]
        return (self.node(key) or self._root).place

    def _refuse_once(self, place: Place, key: str, message: str) -> None:
        if all(found[:2] != (place, key) for found in self.problems.found):
            self.problems.add(place, key, message)


_AUTO = '"auto" takes our default, which for a switch is off'
_SUSPECT = "not converted, but may bear on precision, memory or parallelism; set what you need in a strategy file"
_STRATEGY_WORDS = re.compile(
    r"(?<![a-z])(amp|fp16|bf16|fp8|fsdp|zero_(stage|optimization)|qat|(dp|mp|pp|tp|cp|ep|sp)_(degree|size))(?![a-z])"
    r"|mix(ed)?_precision|recompute|checkpointing|shard|offload|parallel|accumulat|deepspeed|sync_?(bn|batch)"
    r"|quantiz|quant_|ulysses"
)


def _suspects(key: str, node: Node) -> dict[str, Place]:
    """The keys from `key` down that are switched on and whose names sound like a strategy's."""
    idle = (1, -1) if key.endswith(("_degree", "_size")) else ("no", "off", "none")
    if node.value in (None, False, "", [], {}, *idle):
        return {}
    if _STRATEGY_WORDS.search(key.rpartition(".")[2].lower()):
        return {key: node.place}
    return {found: place for inner in _children(node, key) for found, place in _suspects(*inner).items()}


def _join(block: str, key: str) -> str:
    return f"{block}.{key}" if block else key


def _order(place: Place) -> tuple[str, int]:
    return place.source, place.line or 0


def _owner(schema: type[Section], field: str) -> tuple[Any, str]:
    *sections, name = field.split(".")
    owner: Any = schema
    for section in sections:
        owner = owner.model_fields[section].annotation
    return owner, name


def _children(node: Node | None, block: str) -> list[tuple[str, Node]]:
    entries = node.value if node and isinstance(node.value, dict) else {}
    return [(_join(block, name), child) for name, child in entries.items()]


def _descendants(node: Node | None, block: str) -> Iterator[tuple[str, Node]]:
    for key, child in _children(node, block):
        yield key, child
        yield from _descendants(child, key)


def _names_in(block: str, keys: set[str]) -> list[str]:
    prefix = _join(block, "")
    return sorted({key.removeprefix(prefix).split(".")[0] for key in keys if key.startswith(prefix)})


def _is_typo(word: str, known: str) -> bool:
    """Whether a slip of the hand, or two in a long name, turns `known` into `word`."""
    word, known = word.lower().replace("-", "_"), known.lower()
    if abs(len(word) - len(known)) > 2 or len(known) < 4:
        return False
    edits = difflib.SequenceMatcher(None, word, known).get_opcodes()
    slips = sum(max(i2 - i1, j2 - j1) for kind, i1, i2, j1, j2 in edits if kind != "equal")
    return slips <= (2 if len(known) >= 12 or sorted(word) == sorted(known) else 1)


def _abridged(keys: list[str]) -> str:
    """`a.b, a.c` as `a.{b, c}`."""
    blocks: dict[str, list[str]] = {}
    for key in keys:
        block, _, name = key.rpartition(".")
        blocks.setdefault(block, []).append(name)
    listed = {block: ", ".join(names) for block, names in blocks.items()}
    return ", ".join(_join(b, f"{{{names}}}" if b and len(blocks[b]) > 1 else names) for b, names in listed.items())
