"""The checkpoints that `fit` leaves in one folder."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from autostrategy.checkpoint import manifest, shards
from autostrategy.checkpoint.manifest import Order
from autostrategy.errors import CheckpointError

FINAL = "final"
_PERIODIC = re.compile(r"epoch(\d+)(?:-step(\d+))?")
_UNKNOWN: Order = (-1, 0)


class _Save(NamedTuple):
    order: Order
    folder: Path
    is_sound: bool  # as far as the manifest and the files' sizes show


def name_for(epoch: int, step: int | None = None) -> str:
    return f"epoch{epoch}" if step is None else f"epoch{epoch}-step{step}"


def is_member(folder: Path) -> bool:
    return folder.name == FINAL or bool(_PERIODIC.fullmatch(folder.name))


def saved(root: Path) -> list[tuple[int, Path]]:
    """The serial number and folder of each finished save, oldest first. Damaged ones keep their places."""
    return [(max(save.order[0], 0), save.folder) for save in _saves(root)]


def _folders(root: Path) -> list[Path]:
    return [path for path in (root.iterdir() if root.is_dir() else ()) if path.is_dir() and is_member(path)]


def _saves(root: Path) -> list[_Save]:
    saves = sorted(_examined(folder) for folder in _folders(root) if (folder / manifest.NAME).exists())
    if not saves or saves[-1].order == _UNKNOWN:
        return saves
    # What may be the newest goes last, so that a load reports it and does not fall back in silence.
    (serial, _), newest, _ = saves[-1]
    return sorted(
        save._replace(order=(serial + 1, 0)) if save.order == _UNKNOWN and not _precedes(save.folder, newest) else save
        for save in saves
    )


def _examined(folder: Path) -> _Save:
    try:
        content = manifest.read(folder)
    except CheckpointError:
        orders = filter(None, map(shards.order_of, manifest.shard_files(folder)))
        return _Save(max(orders, default=_UNKNOWN), folder, False)
    return _Save(manifest.order_of(content), folder, manifest.first_missing(folder, content) is None)


def _precedes(folder: Path, other: Path) -> bool:
    """Both must agree, since names start again with each call of `fit`, and a copy changes the times."""
    return _place_by_name(folder) < _place_by_name(other) and _written(folder) <= _written(other)


def _place_by_name(folder: Path) -> tuple[float, float]:
    match = _PERIODIC.fullmatch(folder.name)
    return (int(match[1]), float(match[2] or math.inf)) if match else (math.inf, math.inf)


def _written(folder: Path) -> float:
    with suppress(OSError):
        return max((path.stat().st_mtime for path in manifest.shard_files(folder)), default=0)
    return math.inf


def find(path: Path) -> Path:
    """The checkpoint that a user's path means: itself, or the newest of a series."""
    if (path / manifest.NAME).exists():
        return path
    if path.name == manifest.NAME and path.exists():
        return path.parent
    if found := saved(path):
        return found[-1][1]
    cause = f"has no {manifest.NAME}" if path.is_dir() else "is not a folder" if path.exists() else "does not exist"
    raise CheckpointError(f"{path} {cause}; pass the path that save() was given, or fit()'s save_dir")


def prune(root: Path, keep: int | None) -> None:
    """Delete unfinished saves and periodic ones older than the newest `keep` sound ones, but no base."""
    dropped = [folder for folder in _folders(root) if not (folder / manifest.NAME).exists()]
    if keep:
        periodic = [save for save in _saves(root) if save.folder.name != FINAL and save.order != _UNKNOWN]
        sound = [index for index, save in enumerate(periodic) if save.is_sound]
        dropped += [save.folder for save in periodic[: sound[-keep]]] if len(sound) >= keep else []
    for folder in reversed(dropped):  # a base is older than what needs it
        if not manifest.needed_by_others(folder):
            manifest.remove(folder)
