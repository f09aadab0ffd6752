"""What README.md and docs/ hold: blocks of code, commands, links and headings."""

import re
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt
from paths import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]

COMMAND = re.compile(r"([A-Z_]+=\S+ )*(autostrategy|python|make|pytest|pip|source) ")


@dataclass(frozen=True)
class Snippet:
    page: Path
    line: int
    language: str  # a fence's, or "span" for code within a sentence
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def file(self):
        """The name in a first line such as `# train.py`, by which commands refer to the block."""
        named = re.match(r"# (\w+\.(py|yaml))\n", self.text)
        return named and named[1]


@cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def _within_text(page):
    return [(token.map[0] + 1, child) for token in _tokens(page) if token.type == "inline" for child in token.children]


def blocks(*languages, pages=PAGES):
    found = [
        Snippet(page, token.map[0] + 1, token.info.strip(), token.content)
        for page in pages
        for token in _tokens(page)
        if token.type in ("fence", "code_block")
    ]
    return [block for block in found if not languages or block.language in languages]


def library_blocks():
    """The README's Python that imports a model library, which the main environment lacks."""
    return [block for block in blocks("python", pages=[README]) if "from paddleformers" in block.text]


def spans():
    return [
        Snippet(page, line, "span", child.content)
        for page in PAGES
        for line, child in _within_text(page)
        if child.type == "code_inline"
    ]


def commands():
    """Each line of an `sh` block, and each span that starts with the name of a program."""
    lines = [
        Snippet(block.page, block.line + offset, "sh", text)
        for block in blocks("sh")
        for offset, text in enumerate(block.text.splitlines(), 1)
        if text.strip() and not text.startswith("#")
    ]
    return lines + [span for span in spans() if COMMAND.match(span.text)]


def links(page):
    return [target for _, child in _within_text(page) if (target := child.attrGet("href") or child.attrGet("src"))]


def anchors(page):
    """As GitHub derives them from the headings."""
    tokens = _tokens(page)
    titles = [after.content for token, after in pairwise(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
