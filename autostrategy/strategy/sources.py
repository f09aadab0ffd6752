"""Where settings come from: files, presets, `_base_` and `--set`. Each yields trees to apply in order."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable
from pathlib import Path

from autostrategy.errors import StrategyError
from autostrategy.strategy.formats import DETECTION_BASE
from autostrategy.strategy.parsing import decode, parse
from autostrategy.strategy.tree import Node, Place, Problems, from_python, nearest

MAX_BYTES = 1 << 20
MAX_FILES = 100
EMPTY = "the file is empty, so this is the default strategy"


def preset_folder() -> Path:
    return Path(importlib.import_module("autostrategy_configs").__path__[0])


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(preset_folder().glob("*.yaml"))}


def find(name: str | os.PathLike[str], folder: Path = Path()) -> Path:
    """The file that `name` means: a path from `folder` or, for a string, failing that a preset."""
    path = folder / os.path.expanduser(name)
    if os.path.exists(path) and not os.path.isdir(path):
        return path
    known = presets()
    if isinstance(name, str) and name in known:
        return known[name]
    message = f"{path}: " + ("is a folder, not a strategy file" if os.path.isdir(path) else "no such file")
    if near := nearest(path.stem, known, count=3, cutoff=0.5):
        message += f"; did you mean the preset {' or '.join(near)}?"
    elif known and not path.suffix:
        message += f"; the presets are {', '.join(known)}"
    raise StrategyError(message)


def first_file(paths: Iterable[Path]) -> Path | None:
    return next((Path(path) for path in map(os.path.expanduser, paths) if os.path.isfile(path)), None)


def read(path: Path, problems: Problems) -> Node:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise StrategyError(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise StrategyError(f"{path}: larger than 1 MiB; is this a strategy file?")
    return parse(decode(data), str(path), problems)


def layers(root: Node, file: Path | None, problems: Problems) -> list[Node]:
    """`root` preceded by all that it inherits, so that later trees override earlier ones."""
    result: list[Node] = []
    opened = 0

    def visit(node: Node, chain: list[Path]) -> None:
        nonlocal opened
        if not isinstance(node.value, dict):
            result.append(node)
            return
        key = DETECTION_BASE if DETECTION_BASE in node.value and "_base_" not in node.value else "_base_"
        for base in _bases(node, key, problems):
            opened += 1
            if opened > MAX_FILES:
                raise StrategyError(f"{base.place}: {key}: inherits from more than {MAX_FILES} files")
            try:
                path = find(base.value, chain[-1].parent if chain else Path())
                if any(path.samefile(earlier) for earlier in chain):
                    cycle = " -> ".join(map(str, [*chain, path]))
                    raise StrategyError(f"inheritance cycle {cycle}; remove one of these links")
                tree = read(path, problems)
            except StrategyError as error:
                problems.add(base.place, key, str(error))
            else:
                if key == DETECTION_BASE and isinstance(
                    tree.value, dict
                ):  # a part may have no other sign of its format
                    tree.value.setdefault(key, Node(None, base.place))
                visit(tree, [*chain, path])
        # "$schema" is how a JSON file tells an editor where its schema is.
        own = {name: child for name, child in node.value.items() if name not in ("_base_", "$schema")}
        result.append(Node(own, node.place))

    visit(root, [file] if file else [])
    return result


def _bases(node: Node, key: str, problems: Problems) -> list[Node]:
    entry = node.value.get(key)
    if entry is None or entry.value is None:
        return []
    bases = []
    for base in entry.value if isinstance(entry.value, list) else [entry]:
        if isinstance(base.value, str | os.PathLike):
            bases.append(base)
        else:
            problems.add(base.place, key, "expected a path or a preset's name, or a list of them")
    return bases


def flags(assignments: Iterable[str], problems: Problems) -> list[Node]:
    """One tree for each `a.b=value`."""
    trees = []
    for assignment in [assignments] if isinstance(assignments, str) else assignments:
        place = Place(f"--set {assignment}")
        field, equals, text = assignment.partition("=")
        keys = field.strip().split(".")
        if not equals or not all(keys):
            problems.add(place, "", "expected FIELD=VALUE, such as sharding.stage=2")
            continue
        try:
            inner = Problems()
            value = parse(text, "value", inner).plain()
            inner.raise_any()
            for key in reversed(keys):
                value = {key: value}
            trees.append(from_python(value, place))
        except StrategyError as error:
            problems.add(place, "", str(error).removeprefix("value:1: "))
    return trees
