"""YAML or JSON text to a tree with line numbers. Knows nothing of the schema.

The tree is built from parser events, so no tag can construct an object and the limits apply before a
runaway document has been read.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from autostrategy.errors import StrategyError
from autostrategy.strategy.tree import MAX_DEPTH, MAX_NODES, Node, Place, Problems, located
from autostrategy.utils.terminal import CONTROL, escaped

# YAML 1.2's numbers. PyYAML follows 1.1, where 1e3 is text, 010 is eight and 2:4 is 124.
INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,60}(?<!_)\Z")
REAL = re.compile(r"[-+]?(?:[0-9]{1,60}(?:\.[0-9]{0,60})?|\.[0-9]{1,60})(?:[eE][-+]?[0-9]{1,4})?\Z")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep; is this a strategy file?"
_TAG_PREFIX = "tag:yaml.org,2002:"
_SAFE_TAGS = {None, "!"} | {_TAG_PREFIX + tag for tag in ("str", "int", "float", "bool", "null", "seq", "map")}
# How PaddleDetection and PaddleOCR name a value's class. The value is read as plain data, and refused in other files.
_CLASS_TAG = re.compile(r"![A-Z]\w{0,99}|!!python/tuple")
_JSON_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*"?|//[^\n]*|/\*[\s\S]*?(?:\*/|\Z)')
_INDENT_AND_KEY = re.compile(r'^[- \xa0\u3000]*(?:[\w"]+[ \xa0\u3000]*:[ \xa0\u3000]*)?', re.MULTILINE)
_JSON_START = re.compile(r'\s*(?://|/\*|\{\s*(?:["}]|//|/\*))')


def decode(data: bytes) -> str:
    """Text from UTF-8, -16 or -32. Other bytes are tolerated in comments and refused in values."""
    text = data.decode(json.detect_encoding(data), errors="replace")
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    # Text pasted from a web page or typed with an input method has spaces that YAML takes for letters.
    return _INDENT_AND_KEY.sub(lambda match: re.sub("[\xa0\u3000]", " ", match[0]), text)


def parse(text: str, source: str, problems: Problems) -> Node:
    """Parse one document. Duplicate keys go to `problems`; text that yields no tree raises."""
    if _JSON_START.match(text):
        text = _JSON_STRING_OR_COMMENT.sub(_json_as_yaml, text).replace("\t", " ")
    events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    try:
        return _Builder(events, source, problems).document()
    except yaml.MarkedYAMLError as error:
        raise StrategyError(_syntax_error(error, text, source)) from None
    except (yaml.YAMLError, UnicodeError):
        control = re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]", text)
        place = Place(source, text.count("\n", 0, control.start()) + 1 if control else None)
        raise StrategyError(f"{place}: holds an unprintable character; expected YAML or JSON text") from None


def scalar(text: str) -> Any:
    """The value of an unquoted word."""
    if INTEGER.match(text):
        return int(text.replace("_", ""))
    if REAL.match(text):
        return float(text)
    return _WORDS.get(text.lower(), text)


def dump(settings: dict[str, Any]) -> str:
    """YAML that `parse` reads back to the same values."""
    text = yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    return "\n".join(map(escaped, text.split("\n")))  # PyYAML leaves the marks that reorder a line as they are


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        is_plain = scalar(text) == text and not CONTROL.search(text)
        return self.represent_scalar(_TAG_PREFIX + "str", text, None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def _json_as_yaml(match: re.Match[str]) -> str:
    """Blank out comments, keeping lines, and join the surrogate escapes that YAML cannot read."""
    token = match[0]
    if not token.startswith('"'):
        return "\n" * token.count("\n")
    try:
        return json.dumps(json.loads(token), ensure_ascii=False) if "\\ud" in token.lower() else token
    except ValueError:
        return token


def _syntax_error(error: yaml.MarkedYAMLError, text: str, source: str) -> str:
    lines = text.rstrip("\n").split("\n")
    index = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    message = f"{source}:{index + 1}: not valid YAML or JSON: {error.problem}"
    if "nesting" in (error.problem or ""):  # some versions of libyaml stop before we do
        return f"{source}:{index + 1}: {_TOO_DEEP}"
    if re.match(r" *\t", lines[index]):
        return f"{message}; indent with spaces, not tabs"
    if lines[index].startswith("```"):
        return f"{message}; remove the ``` lines of the Markdown fence"
    if "alias" in (error.context or ""):
        return f'{message}; put quotes around a value that starts with *, as in "*"'
    if "escape" in (error.problem or ""):
        return f"{message}; inside double quotes, write each backslash twice"
    if error.context and error.context_mark and error.context_mark.line != index:
        message += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    return f"{message}; check the indentation, brackets, quotes and the space after each colon"


class _Builder:
    def __init__(self, events: Iterator[Any], source: str, problems: Problems) -> None:
        self.events = events
        self.source = source
        self.problems = problems
        self.anchors: dict[str, tuple[Node, int, int]] = {}  # the node, its size and its height
        self.size = 0  # both as if aliases were written out
        self.deepest = 0

    def document(self) -> Node:
        root = Node(None, Place(self.source, 1))
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self.node(next(self.events), "", 0)
                if node.value is None:
                    continue
                if root.value is not None:
                    raise self.refusal(event, "a second document starts here; remove the --- or use _base_")
                root = node
        return root

    def node(self, event: Any, path: str, depth: int) -> Node:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.refusal(event, f"*{event.anchor} names no finished anchor; quote it if it is text")
            node, size, height = self.anchors[event.anchor]
            self.grow(event, size, depth + height)
            return node
        if event.tag not in _SAFE_TAGS:
            tag = event.tag.replace(_TAG_PREFIX, "!!")
            if not _CLASS_TAG.fullmatch(tag):
                raise self.refusal(event, f"the tag {tag} is not allowed; write a plain value")
            self.problems.add_tag(self.place(event), tag)
        size_before, deepest_before, self.deepest = self.size, self.deepest, depth
        self.grow(event, 1, depth)
        node = Node(self.content(event, path, depth), self.place(event), event.tag or "")
        if event.anchor:
            self.anchors[event.anchor] = (node, self.size - size_before, self.deepest - depth)
        self.deepest = max(self.deepest, deepest_before)
        return node

    def content(self, event: Any, path: str, depth: int) -> Any:
        if isinstance(event, yaml.MappingStartEvent):
            return self.mapping(path, depth)
        if isinstance(event, yaml.SequenceStartEvent):
            return [self.node(item, path, depth + 1) for item in self.children()]
        if "\ufffd" in event.value:
            raise self.refusal(event, "this text is not UTF-8; save the file as UTF-8")
        is_text = event.tag == _TAG_PREFIX + "str" or (event.style and not event.tag)
        return event.value if is_text else scalar(event.value)

    def mapping(self, path: str, depth: int) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for event in self.children():
            if not isinstance(event, yaml.ScalarEvent):
                raise self.refusal(event, "expected a field name here")
            self.node(event, path, depth + 1)
            key, place = event.value, self.place(event)
            field = f"{path}.{key}" if path else key
            node = self.node(next(self.events), field, depth + 1)
            if key == "<<":
                for base in node.value if isinstance(node.value, list) else [node]:
                    if not isinstance(base.value, dict):
                        raise self.refusal(event, "<< takes a mapping or a list of mappings")
                    merged = base.value | merged
            else:
                if key in entries:
                    self.problems.add_duplicate(place, field, entries[key].place)
                entries[key] = Node(node.value, place)
        return merged | entries

    def children(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def grow(self, event: Any, size: int, depth: int) -> None:
        self.size += size
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise self.refusal(event, _TOO_DEEP)
        if self.size > MAX_NODES:
            raise self.refusal(event, f"over {MAX_NODES} values, counting aliases; is this a strategy file?")

    def place(self, event: Any) -> Place:
        return Place(self.source, event.start_mark.line + 1)

    def refusal(self, event: Any, message: str) -> StrategyError:
        return StrategyError(located(self.place(event), message))
