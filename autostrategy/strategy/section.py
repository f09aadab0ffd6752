"""The base of every group of settings: checked assignment, dict conversion and provenance."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from autostrategy.errors import StrategyError
from autostrategy.strategy import formats
from autostrategy.strategy.tree import Node, Place, Problems, from_python, nearest
from autostrategy.strategy.values import ValueType, show
from autostrategy.utils.terminal import escaped, printable

# A broken rule: the dotted name of the field to blame, from the section that yields it, and the message.
Rules = Iterator[tuple[str, str]]
_OTHER_NAMES = {"sep": "mesh.cp", "context_parallel": "mesh.cp", "expert_parallel": "mesh.ep"}


def subsection(kind: type[Section], help: str) -> Any:
    return Field(default_factory=kind, description=help)


class Section(BaseModel):
    """A group of settings. Every way of changing one is checked, and a refused change alters nothing."""

    # Pydantic checks field by field, on demand. Building whole-model validators up front would cost
    # `autostrategy check` more than all of its real work.
    model_config = ConfigDict(extra="forbid", defer_build=True)

    _spellings: ClassVar[dict[str, str]] = {}  # other accepted names of fields
    _path: str = PrivateAttr("")
    _root: type[Section] = PrivateAttr()  # the outermost section, where `_path` starts
    _places: dict[str, Place] = PrivateAttr({})

    def __init__(self, config: Mapping[str, Any] | None = None, **fields: Any) -> None:
        values = {
            name: field.default_factory() if field.default_factory else copy.copy(field.default)  # type: ignore[call-arg]
            for name, field in type(self).model_fields.items()
        }
        self.__setstate__(
            {
                "__dict__": values,
                "__pydantic_fields_set__": set(),
                "__pydantic_extra__": None,
                "__pydantic_private__": {"_path": "", "_places": {}},
            }
        )
        self._move_to("", type(self))
        for given in (config, fields or None):
            if given is not None:
                self.from_dict(given)

    def to_dict(self) -> dict[str, Any]:
        """Every field, defaults too, as plain data."""
        return {name: _plain(value, every=True) for name, value in self.__dict__.items()}

    def from_dict(self, config_dict: Mapping[str, Any]) -> None:
        """Set the fields that `config_dict` names, at any depth, and keep the others."""
        tree = from_python(config_dict, Place())
        # A trial on a copy first; then in place, because callers may hold our subsections.
        for target in (copy.deepcopy(self), self):
            problems = Problems()
            target._apply(tree, problems)
            problems.raise_any()

    def get(self, k: str, d: Any = None) -> Any:
        """The field `k` as plain data, or `d` if there is none."""
        return self.to_dict().get(self._spellings.get(k, k), d)

    def __repr__(self) -> str:
        # The format that Paddle's strategies print in.
        return escaped("{" + "".join(f'"{name}":"{value}",' for name, value in self.to_dict().items()) + "}")

    __str__ = __repr__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.to_dict() == other.to_dict()

    if not TYPE_CHECKING:  # so that type checkers still see misspelt attributes

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_"):
                return super().__getattr__(name)
            if name in self._spellings:
                return getattr(self, self._spellings[name])
            raise AttributeError(printable(f"{self._dotted(name)}: {self._unknown(name)}"))

        def __setattr__(self, name: str, value: Any) -> None:
            if name in self.__private_attributes__:
                super().__setattr__(name, value)
                return
            problems, draft = Problems(), self._blank()
            draft._apply(from_python({name: value}, Place()), problems)
            problems.raise_any()
            name = self._spellings.get(name, name)
            self._store(name, draft.__dict__[name], Place())

        def __delattr__(self, name: str) -> None:
            raise StrategyError(f"{self._dotted(name)}: a field cannot be deleted; assign its default")

    def _rules(self) -> Rules:
        """Rules between fields. They wait for `Strategy.check`, so that fields can be set in any order."""
        yield from ()

    def _apply(self, node: Node, problems: Problems) -> None:
        if node.value is None:
            return
        fields = type(self).model_fields
        if not isinstance(node.value, dict):
            example = "enable" if "enable" in fields else next(iter(fields))
            message = f'expected fields such as "{example}: ...", got {show(node.plain())}'
            problems.add(node.place, self._path, message)
            return
        seen: dict[str, str] = {}
        for key, child in node.value.items():
            name = self._spellings.get(key, key)
            if name not in fields:
                problems.add(child.place, self._dotted(key), self._unknown(key))
            elif seen.setdefault(name, key) != key:
                problems.add(child.place, self._dotted(key), f'duplicate of "{seen[name]}"; keep only one')
            else:
                self._apply_field(name, child, problems)

    def _apply_field(self, name: str, node: Node, problems: Problems) -> None:
        hint = type(self).model_fields[name].annotation
        kind, value, path = section_type(hint), self.__dict__[name], self._dotted(name)
        if kind is None:
            value, faults = value_type(type(self), name).read(node)
            for place, message in faults:
                problems.add(place, path, message)
            if faults:
                return
        elif kind is hint:
            value._apply(node, problems)
        elif node.value is None:
            value = type(value)()
        elif not isinstance(node.value, type(value)):
            shape = "a list of mappings" if isinstance(value, list) else "a mapping from names to groups"
            problems.add(node.place, path, f"expected {shape}, got {show(node.plain())}")
            return
        elif isinstance(value, list):
            value = [kind()._move_to(f"{path}.{index}", self._root) for index in range(len(node.value))]
            for item, child in zip(value, node.value):
                item._apply(child, problems)
        else:
            for key, child in node.value.items():
                if not isinstance(value.get(key), kind):
                    value[key] = kind()._move_to(f"{path}.{key}", self._root)
                value[key]._apply(child, problems)
        self._store(name, value, node.place)

    def _store(self, name: str, value: Any, place: Place) -> None:
        self.__dict__[name] = value
        self.model_fields_set.add(name)
        self._places[name] = place

    def _recheck(self, problems: Problems) -> None:
        """Validate lists and groups again, since editing one in place bypasses assignment."""
        for name, value in self.__dict__.items():
            if not isinstance(value, list | dict) or not (value or name in self.model_fields_set):
                continue
            draft, before = self._blank(), len(problems.found)
            draft._apply_field(name, from_python(value, Place()), problems)
            if len(problems.found) > before:
                continue
            fresh = draft.__dict__[name]
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                checked = fresh[str(key) if isinstance(value, dict) else key]
                if isinstance(checked, Section) and type(value[key]) is type(checked):
                    value[key]._move_to(checked._path, self._root)  # kept, for its line numbers
                else:
                    value[key] = checked
        for _, child in self._children():
            child._recheck(problems)

    def _children(self) -> Iterator[tuple[str, Section]]:
        for name, value in self.__dict__.items():
            if isinstance(value, Section):
                yield name, value
            elif isinstance(value, list | dict):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                yield from ((f"{name}.{key}", item) for key, item in items if isinstance(item, Section))

    def _walk(self) -> Iterator[Section]:
        yield self
        for _, child in self._children():
            yield from child._walk()

    def _explicit(self) -> dict[str, Any]:
        """The fields that were assigned or edited in place, as plain data."""
        result = {}
        for name, value in self.__dict__.items():
            plain = _plain(value, every=False)
            if isinstance(value, Section):
                if plain:
                    result[name] = plain
            elif name in self.model_fields_set or plain != type(self).model_fields[name].default:
                result[name] = plain
        return result

    def _blank(self) -> Section:
        return type(self)()._move_to(self._path, self._root)

    def _move_to(self, path: str, root: type[Section]) -> Section:
        self._path, self._root = path, root
        for name, child in self._children():
            child._move_to(self._dotted(name), root)
        return self

    def _dotted(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name

    def _unknown(self, name: str) -> str:
        fields, paths = type(self).model_fields, defaults_of(self._root)
        if self._dotted(name) in paths and "." in name:
            head, rest = name.split(".", 1)
            return f'unknown field; nest "{rest}" under "{head}"'
        if other := _OTHER_NAMES.get(name):
            return f'unknown field; did you mean "{other}"?'
        elsewhere = [path for path in paths if f".{path}".endswith(f".{name}")]
        if not (near := nearest(name, fields, cutoff=0.8)) and 0 < len(elsewhere) <= 2:
            near = elsewhere
        if not near and not self._path and "mesh" in fields and (advice := formats.stray(name)):
            return advice
        if near := near or nearest(name, fields):
            return "unknown field; did you mean " + " or ".join(f'"{match}"' for match in near) + "?"
        return f"unknown field; the fields here are {', '.join(fields)}"


def section_type(hint: Any) -> type[Section] | None:
    """The section class that a field holds, alone or in a list or dict; None for a plain value."""
    kind = get_args(hint)[-1] if get_origin(hint) in (list, dict) else hint
    return kind if get_origin(kind) is None and issubclass(kind, Section) else None


@cache
def defaults_of(kind: type[Section]) -> dict[str, Any]:
    """The default of every field that is not a section, at any depth, under its dotted name."""
    found: dict[str, Any] = {}
    for name, field in kind.model_fields.items():
        inner = section_type(field.annotation)
        if inner and get_origin(field.annotation) is None:
            found |= {f"{name}.{path}": default for path, default in defaults_of(inner).items()}
        else:
            found[name] = field.default
    return found


@cache
def value_type(owner: type[Section], name: str) -> ValueType:
    return ValueType(owner.model_fields[name].rebuild_annotation())


def _plain(value: Any, every: bool) -> Any:
    if isinstance(value, Section):
        return value.to_dict() if every else value._explicit()
    if isinstance(value, dict):
        return {key: _plain(item, every) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, every) for item in value]
    return value
