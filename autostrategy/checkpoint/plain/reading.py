"""Finding the tensors of a weights file, of an index of such files, or of their folder."""

import json
import re
from pathlib import Path

import safetensors

from autostrategy.checkpoint import manifest, shards
from autostrategy.checkpoint.plain import pdparams
from autostrategy.checkpoint.plain.stored import OpenFile, Stored, unreadable
from autostrategy.errors import CheckpointError

SUFFIXES = (".safetensors", ".pdparams")
INDEX = ".index.json"
NUMBERED = re.compile(r"-\d+-of-\d+\.\w+$")
# Paddle's libraries write bfloat16 as NumPy holds it for them.
_DTYPES = {code: name for name, code in shards.CODES.items()} | {"U16": "bfloat16"}
_LFS_POINTER = b"version https://git-lfs"


def find(path: Path) -> Path | None:
    """The weights file or the index that a path means, if it means one."""
    if not path.is_dir():
        return path if path.name.endswith((*SUFFIXES, INDEX)) and path.exists() else None
    found = sorted(
        each.name
        for each in path.iterdir()
        if each.name.removesuffix(INDEX).endswith(SUFFIXES) and each.is_file() and not each.name.startswith(".")
        if not manifest.SHARD.fullmatch(each.name) and not NUMBERED.search(each.name)
    )
    if len(found) > 1:
        raise CheckpointError(f"{path} has several sets of weights ({', '.join(found)}); pass the path of one")
    return path / found[0] if found else None


def tensors_at(path: Path) -> dict[str, Stored]:
    """By their keys. Only the files' tables of contents are read."""
    if not path.name.endswith(INDEX):
        return tensors_in(OpenFile(path))
    places = weight_map(path)
    shards.allow_open_files(len(set(places.values())))
    files = {}
    for name in dict.fromkeys(places.values()):
        if not (path.parent / name).is_file():
            raise CheckpointError(f"{path} lists {name}, which is not in its folder; download or copy that file too")
        files[name] = tensors_in(OpenFile(path.parent / name))
    for key, name in places.items():
        if key not in files[name]:
            raise CheckpointError(f"{path} places {key} in {name}, which lacks it; take all files from one export")
    return {key: files[name][key] for key, name in places.items()}


def weight_map(index: Path) -> dict[str, str]:
    """Each key's file."""
    try:
        content = json.loads(index.read_bytes())
    except (ValueError, RecursionError) as error:
        raise unreadable(index, f"it is not JSON ({error})") from None
    places = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(places, dict) or not places:
        raise unreadable(index, 'it has no "weight_map" from keys to files')
    for key, name in places.items():
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(SUFFIXES):
            raise CheckpointError(
                f"{index} places {key} in {name!r}; an index may name only {' and '.join(SUFFIXES)} files beside it"
            )
    return places


def tensors_in(file: OpenFile) -> dict[str, Stored]:
    if file.read(0, min(file.size, len(_LFS_POINTER))).tobytes() == _LFS_POINTER:
        raise CheckpointError(f"{file.path} is a Git LFS pointer, not the weights; fetch them with git lfs pull")
    return pdparams.tensors_in(file) if file.path.suffix == ".pdparams" else _safetensors_in(file)


def _safetensors_in(file: OpenFile) -> dict[str, Stored]:
    """The library checks the header, but does not tell where a tensor lies."""
    try:
        with safetensors.safe_open(file.path, "numpy"), file.path.open("rb") as stream:
            table, start = shards.read_header(stream)
    except safetensors.SafetensorError as error:
        raise unreadable(file.path, f"it is cut short, or is not a safetensors file ({error})") from None
    table.pop("__metadata__", None)
    return {
        key: Stored(file, start + line["data_offsets"][0], _DTYPES.get(line["dtype"], line["dtype"]), (*line["shape"],))
        for key, line in table.items()
    }
