"""The manifest: what a checkpoint holds. Putting it in place is what makes a save count."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from autostrategy.errors import CheckpointError

FORMAT = "autostrategy-checkpoint"
VERSION = 2  # which adds bases. A checkpoint without one is written as version 1.
NAME = "manifest.json"
LOCK = ".autostrategy.lock"
_USERS = ".autostrategy.users"  # in a base: the folders in which there are checkpoints that need it
SHARD = re.compile(r"shard-[0-9a-f]+-\d+\.safetensors")

Manifest = dict[str, Any]
Order = tuple[int, int]  # sorts the saves in a save_dir


def shard_name(token: str, rank: int) -> str:
    """Each save has a token of its own, so that it never writes over the files of the last."""
    return f"shard-{token}-{rank:05}.safetensors"


def shard_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if SHARD.fullmatch(path.name)]


def order_of(content: Manifest) -> Order:
    return content.get("serial", 0), content["counters"]["updates"]  # a callback's saves have no serial number


def first_missing(folder: Path, content: Manifest) -> Path | None:
    """A shard, or a file of the base, that is not there in its full size."""
    own = (folder / name for name, line in content["shards"].items() if not _has_size(folder / name, line))
    based = (Path(line["absolute"]) for line in base_lines(content) if base_path(folder, line) is None)
    return next(own, None) or next(based, None)


def _has_size(path: Path, line: Mapping[str, Any]) -> bool:
    return os.path.isfile(path) and path.stat().st_size == line["bytes"]


def base_lines(content: Manifest) -> list[dict[str, Any]]:
    return content["base"]["files"] if content.get("base") else []


def base_path(folder: Path, line: Mapping[str, Any], places: Sequence[Path] = ()) -> Path | None:
    """Where a file of the base is now. `places` are files and folders that come before the recorded paths."""
    given = (place / Path(line["path"]).name if place.is_dir() else place for place in places)
    paths = (*given, Path(os.path.normpath(folder.resolve() / line["path"])), Path(line["absolute"]))
    return next((path for path in paths if _has_size(path, line)), None)


def _base_shards(content: Manifest) -> set[str]:
    return {Path(line["path"]).name for line in base_lines(content)}


def _tell_bases(folder: Path, content: Manifest) -> None:
    """Leave word with each checkpoint that this one needs, for whichever job later replaces or prunes that."""
    paths = (Path(line["absolute"]) for line in base_lines(content))
    for base in {path.parent for path in paths if SHARD.fullmatch(path.name)} - {folder.resolve()}:
        place = os.path.relpath(folder.resolve().parent, base)
        if place not in _user_places(base) and os.access(base, os.W_OK):
            with (base / _USERS).open("ab") as file:  # appended, since the jobs of a sweep share a base
                file.write(b"\n" + os.fsencode(place))
                file.flush()
                os.fsync(file.fileno())
            _sync(base)


def _user_places(folder: Path) -> set[str]:
    try:
        return set(os.fsdecode((folder / _USERS).read_bytes()).split("\n")) - {""}
    except FileNotFoundError:
        return set()


def needed_by_others(folder: Path) -> set[str]:
    """The shards in `folder` that are the base of another checkpoint."""
    needed: set[str] = set()
    for place in _user_places(folder):
        for path in (folder / place).glob(f"*/{NAME}"):
            if path.parent.resolve() != folder.resolve():
                with suppress(CheckpointError):
                    needed |= _base_shards(read(path.parent))
    return needed and needed.intersection(path.name for path in shard_files(folder))


def _digest(manifest: Manifest) -> str:
    content = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def read(folder: Path) -> Manifest:
    path = folder / NAME
    try:
        manifest = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"{path}: {error.strerror}; pass a folder that save() or fit() wrote") from None
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not JSON ({error})") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise CheckpointError(f"{path} is not a checkpoint's manifest; pass a folder that save() or fit() wrote")
    if manifest.get("version") not in range(1, VERSION + 1):
        raise CheckpointError(
            f"{path} has format version {manifest.get('version')!r}, but this autostrategy reads up to version "
            f"{VERSION}; install a newer one"
        )
    if manifest.get("sha256") != _digest(manifest):
        raise damaged(path, "its checksum is wrong")
    return manifest


def damaged(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {cause}; copy it again, or move {path.parent} away and load another")


def commit(folder: Path, content: Manifest) -> None:
    """Make `content` the folder's checkpoint, then drop the shards of any other save."""
    _tell_bases(folder, content)
    if missing := first_missing(folder, content):
        raise CheckpointError(f"rank 0 cannot see {missing}; save to a folder that all hosts share")
    # Through JSON first, so that the checksum is of what a reader will get.
    manifest = json.loads(json.dumps({"format": FORMAT, "version": 2 if base_lines(content) else 1, **content}))
    manifest["sha256"] = _digest(manifest)
    _sync(folder)
    with replacing(folder / NAME) as file:
        file.write(json.dumps(manifest, indent=1).encode() + b"\n")
    _sync(folder)
    _sync(folder.parent)
    drop_shards(folder, kept=_own_files(manifest))


def _own_files(content: Manifest) -> set[str]:
    """A checkpoint that took the place of its base has that one's frozen shards in its folder."""
    return {*content["shards"], *_base_shards(content)}


def drop_shards(folder: Path, kept: Collection[str] = ()) -> None:
    kept = {*kept, *needed_by_others(folder)}
    for path in shard_files(folder):
        if path.name not in kept:
            with suppress(OSError):  # the next save tries again
                path.unlink()


def drop_unfinished(folder: Path) -> None:
    """Give back the space of saves that failed or were killed. A manifest that cannot be read keeps all."""
    with suppress(CheckpointError, OSError):
        drop_shards(folder, kept=_own_files(read(folder)) if (folder / NAME).exists() else ())


def remove(folder: Path) -> None:
    """Delete a checkpoint, manifest first. Other files stay, and so does their folder."""
    for name in (NAME, _partial(folder / NAME).name, LOCK):
        (folder / name).unlink(missing_ok=True)
    drop_shards(folder)
    with suppress(OSError):
        if not shard_files(folder):
            (folder / _USERS).unlink(missing_ok=True)
        folder.rmdir()


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    try:
        with _partial(path).open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(_partial(path), path)
    finally:
        with suppress(OSError):
            _partial(path).unlink()


def _sync(folder: Path) -> None:
    with suppress(OSError):  # some network file systems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
