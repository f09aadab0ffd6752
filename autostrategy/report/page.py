"""Putting the style, the scripts and a dry run's data into one file."""

import gzip
import hashlib
import json
from base64 import b64encode
from importlib.resources import files
from string import Template
from typing import TYPE_CHECKING

from autostrategy.report.contents import contents

if TYPE_CHECKING:
    from autostrategy.engine.dry_run import DryRun

_SCRIPTS = (
    *("common", "tips", "summary", "chooser", "mesh", "chart", "timeline", "memory"),
    *("bars", "regions", "passes", "address", "main"),
)


def render(run: "DryRun", title: str) -> str:
    # Packing makes a large page a tenth of the size, and no name of the user's can end up as markup.
    data = gzip.compress(json.dumps(contents(run, title), separators=(",", ":")).encode(), compresslevel=6, mtime=0)
    style, script = _asset("page.css"), "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    return Template(_asset("page.html")).substitute(
        policy=f"default-src 'none'; img-src data:; style-src {_digest(style)}; script-src {_digest(script)}",
        style=style,
        script=script,
        data=b64encode(data).decode(),
    )


def _asset(name: str) -> str:
    return (files("autostrategy.report") / "assets" / name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
