"""The manifest: what a checkpoint holds. Putting it in place is what makes a save count."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from autostrategy.errors import CheckpointError

FORMAT = "autostrategy-checkpoint"
VERSION = 1
NAME = "manifest.json"
LOCK = ".autostrategy.lock"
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
    """A shard that is not there in its full size."""
    sizes = {folder / name: shard["bytes"] for name, shard in content["shards"].items()}
    return next((path for path, size in sizes.items() if not path.exists() or path.stat().st_size != size), None)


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
    if missing := first_missing(folder, content):
        raise CheckpointError(f"rank 0 cannot see {missing}; save to a folder that all hosts share")
    # Through JSON first, so that the checksum is of what a reader will get.
    manifest = json.loads(json.dumps({"format": FORMAT, "version": VERSION, **content}))
    manifest["sha256"] = _digest(manifest)
    _sync(folder)
    with replacing(folder / NAME) as file:
        file.write(json.dumps(manifest, indent=1).encode() + b"\n")
    _sync(folder)
    _sync(folder.parent)
    drop_shards(folder, kept=manifest["shards"])


def drop_shards(folder: Path, kept: Collection[str] = ()) -> None:
    for path in shard_files(folder):
        if path.name not in kept:
            with suppress(OSError):  # the next save tries again
                path.unlink()


def drop_unfinished(folder: Path) -> None:
    """Give back the space of saves that failed or were killed. A manifest that cannot be read keeps all."""
    with suppress(CheckpointError, OSError):
        drop_shards(folder, kept=read(folder)["shards"] if (folder / NAME).exists() else ())


def remove(folder: Path) -> None:
    """Delete a checkpoint, manifest first. Other files stay, and so does their folder."""
    for name in (NAME, _partial(folder / NAME).name, LOCK):
        (folder / name).unlink(missing_ok=True)
    drop_shards(folder)
    with suppress(OSError):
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
