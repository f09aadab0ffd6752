"""`save_state_dict` and `load_state_dict`: any dict of tensors, in the files of an engine's checkpoint."""

import os
import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from autostrategy import __version__
from autostrategy.backend import host, modes, tensors
from autostrategy.backend.paddle_sharded import refuse_sharded
from autostrategy.backend.state import snapshots
from autostrategy.backend.tensors import Tensor
from autostrategy.checkpoint import manifest, rotation, shards
from autostrategy.checkpoint.collective_io import on_all, on_first
from autostrategy.checkpoint.lock import locked
from autostrategy.checkpoint.paths import as_path
from autostrategy.checkpoint.reader import Checkpoint
from autostrategy.comm import Group
from autostrategy.engine.session import Session
from autostrategy.errors import CheckpointError
from autostrategy.runtime.state.sources import Counters
from autostrategy.semi_auto import state
from autostrategy.semi_auto.ranks import everyone, note

_VERSION = re.compile(r"version-(\d+)")

Leaves = dict[str, tuple[Any, Any]]  # by dotted key: the dict that holds a value, and its key there


def save_state_dict(
    state_dict: Mapping[str, Any],
    path: str | os.PathLike[str],
    process_group: Any = None,
    coordinator_rank: int = 0,
    unique_id: int | None = None,
    async_save: bool = False,
    safetensors: bool = False,
    save_replicas: bool = False,
) -> None:
    """Write tensors and plain values, in dicts within dicts, as the next version in `path`. Every rank must call it.

    The values are those of `coordinator_rank`. The files are in the safetensors format in any case.
    """
    group, root = _group("save_state_dict", process_group, coordinator_rank, unique_id), as_path(path)
    if async_save:
        note("dist.save_state_dict: async_save has no effect: the checkpoint is whole when the call returns")
    if save_replicas:
        note("dist.save_state_dict: save_replicas has no effect: each tensor is saved once, for any layout to load")
    what, arrays, values = f"saving {root}", {}, {}
    with modes.eager():
        for key, (holder, name) in _leaves(state_dict, "save_state_dict").items():
            if isinstance(value := holder[name], paddle.Tensor):
                arrays[key] = state.whole(value)
            elif isinstance(value, np.ndarray):
                arrays[key] = tensors.from_numpy(value, tensors.HOST)
            else:
                values[key] = _plain(key, value)
        with locked(group, root):
            newest = on_first(group, what, lambda: max(_versions(root), default=-1))
            folder = root / f"version-{newest + 1 if unique_id is None else unique_id}"
            is_writer = group.rank == coordinator_rank
            on_all(group, what, partial(_write, folder, arrays, values, group.rank) if is_writer else lambda: None)


def _write(folder: Path, arrays: Mapping[str, Tensor], values: Mapping[str, Any], rank: int) -> None:
    def pieces(tensor: Tensor) -> Iterator[np.ndarray]:
        yield host.elements(tensor.detach().contiguous().reshape([-1]))

    if lazy := [key for key, tensor in arrays.items() if not tensors.has_memory(tensor) and 0 not in tensor.shape]:
        raise CheckpointError(f"{lazy[0]} has no values in this process; save the state_dict() of its DistModel")
    entries: list[shards.Entry] = [
        (shards.Part.whole(key, "param", tensors.dtype_name(tensor.dtype), tensor.shape), partial(pieces, tensor))
        for key, tensor in arrays.items()
    ]
    folder.mkdir(exist_ok=True)
    name = manifest.shard_name(secrets.token_hex(4), rank)
    content = {"written_by": {"version": __version__}, "keys": {key: key for key in arrays}, "values": values}
    try:
        written = {name: shards.write(folder / name, entries, (0, 0))}
        manifest.commit(folder, {**content, "counters": asdict(Counters()), "optimizer": None, "shards": written})
    finally:
        manifest.drop_unfinished(folder)


def load_state_dict(
    state_dict: MutableMapping[str, Any],
    path: str | os.PathLike[str],
    process_group: Any = None,
    coordinator_rank: int = 0,
    unique_id: int | None = None,
    offload: bool = False,
    mw_name_compatibility: bool = True,
    aoa_config: Any = None,
    safetensors: bool = False,
    worker_groups: Any = None,
    comm_method: str = "broadcast",
) -> None:
    """Fill `state_dict` in place from the newest version in `path`, and so the DistModel that it came from.

    Every rank must call it. Each reads the files itself, a tensor at a time and through the host.
    """
    group = _group("load_state_dict", process_group, coordinator_rank, unique_id)
    if aoa_config:
        raise CheckpointError("dist.load_state_dict cannot apply aoa_config; load under the saved keys, and convert")
    idle = {"worker_groups": worker_groups, "comm_method": comm_method != "broadcast"}
    for name in filter(idle.get, idle):
        note(f"dist.load_state_dict: {name} has no effect: every rank reads the files itself")
    if not mw_name_compatibility:
        note("dist.load_state_dict: mw_name_compatibility has no effect: no key is renamed")
    checkpoint = _opened(group, as_path(path), unique_id)
    with modes.eager():
        leaves, saved = _leaves(state_dict, "load_state_dict"), _Saved(checkpoint)
        _check_fit(leaves, saved)
        for key in [key for key in leaves if key.endswith(state.COUNTERS) and key in saved.readers]:
            _make_room(leaves, key, saved)
        if missing := [key for key in leaves if key not in saved.readers]:
            note(f"{checkpoint.folder} is loaded in part: it has no {state.listed(missing)}")
        loaded: dict[Session, dict[str, Tensor]] = defaultdict(dict)
        for key, (holder, name) in leaves.items():
            if key in saved.readers:
                _fill(holder, name, saved.readers[key]())
                if origin := state.origin_of(holder[name]):
                    loaded[origin[0]][origin[1]] = holder[name]
    for session, entries in loaded.items():
        state.scatter(session, entries)


class _Saved:
    """A checkpoint of `save_state_dict` or of an engine, under the keys of a state dict."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        def read(name: str, slot: str) -> Tensor:
            return tensors.from_numpy(checkpoint.read(name, slot), tensors.HOST)

        content, self.folder = checkpoint.manifest, checkpoint.folder
        keyed = {key: (name, "param") for key, name in content["keys"].items()}
        rest = {(name, slot) for name in checkpoint.names for slot in checkpoint.slots(name)} - {*keyed.values()}
        slots = {state.key_of(*slot): slot for slot in sorted(rest)}
        self.shapes = {key: checkpoint.describe(*slot)[1] for key, slot in (keyed | slots).items()}
        self.readers: dict[str, Callable[[], Any]] = {k: partial(read, *slot) for k, slot in (keyed | slots).items()}
        self.readers |= {key: partial(content["values"].get, key) for key in content.get("values", ())}
        if optimizer := content["optimizer"]:
            counters = partial(state.counters_tensor, content["counters"], optimizer["class"], slots)
            self.readers[state.COUNTERS] = counters


def _check_fit(leaves: Leaves, saved: _Saved) -> None:
    if leaves and not leaves.keys() & saved.readers.keys():
        raise CheckpointError(
            f"{saved.folder} has none of the keys {state.listed(list(leaves))}, but "
            f"{state.listed(list(saved.readers))}; pass a dict like the one that was saved"
        )
    for key, (holder, name) in leaves.items():
        if key in saved.readers and not key.endswith(state.COUNTERS):
            shape = tuple(holder[name].shape) if isinstance(holder[name], paddle.Tensor | np.ndarray) else None
            if shape != saved.shapes.get(key):
                raise CheckpointError(
                    f"{saved.folder}: {key} was saved as {_kind(saved.shapes.get(key))} but is {_kind(shape)}; build "
                    "the model that was saved"
                )


def _kind(shape: tuple[int, ...] | None) -> str:
    return "a plain value" if shape is None else f"a tensor of shape {list(shape)}"


def _make_room(leaves: Leaves, key: str, saved: _Saved) -> None:
    """The counters change their length, and list state that only updates or passes create."""
    (holder, name), prefix, counters = leaves[key], key.removesuffix(state.COUNTERS), saved.readers[key]()
    origin, blanks = state.origin_of(holder[name]), {name: counters}
    for slot in state.read_counters(counters)["slots"]:
        if prefix + slot not in leaves and prefix + slot in saved.readers:
            added = name.removesuffix(state.COUNTERS) + slot
            blanks[added], leaves[prefix + slot] = saved.readers[prefix + slot](), (holder, added)
    for added, tensor in blanks.items():
        holder[added] = tensor
        if origin:
            state.set_origin(tensor, origin[0], added.removeprefix(name.removesuffix(state.COUNTERS)))


def _fill(holder: Any, name: Any, value: Any) -> None:
    if isinstance(target := holder[name], paddle.Tensor):
        value = tensors.cast(value, tensors.dtype_name(target.dtype))
        is_copy = tensors.has_memory(target) and tensors.is_on_host(target)
        target.set_value(value if is_copy else tensors.on_device(value))
    elif isinstance(target, np.ndarray):
        target[...] = tensors.to_numpy(value)
    else:
        holder[name] = value


def _leaves(nest: Any, caller: str, prefix: str = "") -> Leaves:
    if not isinstance(nest, Mapping):
        raise CheckpointError(f"dist.{caller} was given a {type(nest).__name__}; pass a dict, as state_dict() gives")
    found: Leaves = {}
    for name, value in nest.items():
        refuse_sharded(value, key := f"{prefix}{name}")
        own = _leaves(value, caller, f"{key}.") if isinstance(value, Mapping) else {key: (nest, name)}
        if twice := own.keys() & found.keys():
            raise CheckpointError(f"dist.{caller}: two entries have the dotted key {min(twice)}; rename one")
        found |= own
    return found


def _plain(key: str, value: Any) -> Any:
    plain = value if isinstance(value, str) else snapshots.plain(value)
    if plain is None and value is not None:
        raise CheckpointError(f"{key} is a {type(value).__name__}; save tensors, arrays, numbers and strings")
    return plain


def _group(caller: str, process_group: Any, coordinator_rank: int, unique_id: int | None) -> Group:
    group = everyone()
    if process_group is not None and getattr(process_group, "nranks", None) != group.size:
        raise CheckpointError(f"dist.{caller} runs on all ranks of the job; leave out process_group")
    if coordinator_rank not in range(group.size):
        raise CheckpointError(f"dist.{caller}: coordinator_rank is {coordinator_rank!r}; pass one below {group.size}")
    if unique_id is not None and (type(unique_id) is not int or unique_id < 0):
        raise CheckpointError(f"dist.{caller}: unique_id is {unique_id!r}; pass an integer of at least 0")
    return group


def _versions(root: Path) -> dict[int, Path]:
    found = ((_VERSION.fullmatch(path.parent.name), path.parent) for path in root.glob(f"version-*/{manifest.NAME}"))
    return {int(match[1]): folder for match, folder in found if match}


def _folder(root: Path, unique_id: int | None) -> Path:
    versions = _versions(root)
    if unique_id is not None and unique_id not in versions:
        raise CheckpointError(f"{root} has no version {unique_id}; pass one of {sorted(versions)} as unique_id")
    if not versions and any(root.glob("*.metadata")):
        raise CheckpointError(
            f"{root} was written by Paddle's own save_state_dict; read it with paddle.distributed."
            "load_merged_state_dict, and give the weights to the layer's set_state_dict"
        )
    if not root.exists():
        raise CheckpointError(f"{root} does not exist; pass the path that save_state_dict or save() was given")
    return versions[max(versions) if unique_id is None else unique_id] if versions else rotation.find(root)


def _opened(group: Group, root: Path, unique_id: int | None) -> Checkpoint:
    found: list[Checkpoint] = []

    def check() -> str:
        found.append(Checkpoint(_folder(root, unique_id), group.rank, group.size))
        return str(found[0].manifest["sha256"])

    if len(set(on_all(group, f"reading {root}", check))) > 1:
        raise CheckpointError(f"the ranks find different checkpoints at {root}; give all the same, shared folder")
    found[0].check_complete()
    return found[0]
