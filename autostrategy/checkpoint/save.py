"""Writing the training state. Every rank makes the same calls."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from autostrategy import __version__
from autostrategy.backend import modes
from autostrategy.backend.state import residence, snapshots
from autostrategy.checkpoint import manifest, shards
from autostrategy.checkpoint.collective_io import on_all, on_first
from autostrategy.checkpoint.entries import entries_of
from autostrategy.checkpoint.load import load, opened, schedule_state
from autostrategy.checkpoint.lock import locked
from autostrategy.checkpoint.restored import Restored
from autostrategy.checkpoint.stateful import Stateful
from autostrategy.errors import CheckpointError
from autostrategy.runtime.state.sources import ModelSource, Source
from autostrategy.runtime.state.training_state import State


def save(session: Stateful, folder: Path, more: Mapping[str, Any]) -> None:
    """`more` goes into the manifest."""
    group, what = session.axes.group("world"), f"saving {folder}"

    def begin() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        manifest.drop_unfinished(folder)
        return secrets.token_hex(4)

    def write() -> dict[str, Any]:
        entries = entries_of(source, session.model, session.optimizer, group.rank)
        name = manifest.shard_name(token, group.rank)
        folder.mkdir(parents=True, exist_ok=True)  # where it is not shared, the commit says so
        if not entries:
            return {}
        with _undoing_draws(session, source):
            return {name: shards.write(folder / name, entries, (more.get("serial", 0), source.counters.updates))}

    with modes.eager():
        session.catch_up()
        source = session.source  # it may refuse, and then no folder is made
    with modes.eager(), locked(group, folder):
        token = on_first(group, what, begin)
        try:
            written = {name: line for lines in on_all(group, what, write) for name, line in lines.items()}
            on_first(group, what, lambda: manifest.commit(folder, {**_described(session), **more, "shards": written}))
        except CheckpointError:
            on_first(group, what, lambda: manifest.drop_unfinished(folder))
            raise
        is_lazy = not all(residence.is_resident(w) for w in session.model.weights.values() if w.is_parameter)
        if not isinstance(source, State) and any(group.exchange(is_lazy, "the choice of a source")):
            load(session, opened(session, folder))  # the only place that has the values which were drawn


@contextmanager
def _undoing_draws(session: Stateful, source: Source) -> Iterator[None]:
    """Lazy weights draw from the global generators, on this rank alone.

    Without any, the generators are left alone, since a data loader's thread may be drawing too.
    """
    draws = any(
        isinstance(source.origin(name) if isinstance(source, Restored) else source, ModelSource)
        for name, weight in session.model.weights.items()
        if weight.is_parameter and not residence.is_resident(weight)
    )
    generators = snapshots.generators() if draws else None
    try:
        yield
    finally:
        if generators is not None:
            snapshots.set_generators(generators)


def _described(session: Stateful) -> dict[str, Any]:
    optimizer = session.optimizer
    return {
        "written_by": {"version": __version__, "mesh": session.axes.mesh.to_dict()},
        "keys": session.model.keys,
        "counters": asdict(session.source.counters),
        "optimizer": optimizer
        and {
            "class": optimizer.name,
            "opaque": optimizer.is_opaque,
            "rate": optimizer.learning_rate(),
            "first_rate": optimizer.first_rate,
            "schedule": schedule_state(optimizer),
        },
    }
