"""Writing the training state. Every rank makes the same calls."""

import json
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from autostrategy import __version__
from autostrategy.backend import modes
from autostrategy.backend.state import residence, snapshots
from autostrategy.backend.state.optimizers import Optimizer
from autostrategy.checkpoint import background, bases, frozen, manifest, shards
from autostrategy.checkpoint.background import PendingSave
from autostrategy.checkpoint.collective_io import on_all, on_first
from autostrategy.checkpoint.entries import entries_of
from autostrategy.checkpoint.load import load, opened, schedule_state
from autostrategy.checkpoint.lock import locked
from autostrategy.checkpoint.restored import undrawn
from autostrategy.checkpoint.shards import Entry
from autostrategy.checkpoint.stateful import Stateful
from autostrategy.comm import Group
from autostrategy.errors import CheckpointError
from autostrategy.runtime.state.training_state import State


def save(
    session: Stateful,
    folder: Path,
    more: Mapping[str, Any],
    *,
    standalone: bool = True,
    in_background: bool = False,
    afterwards: Callable[[], None] | None = None,
) -> PendingSave:
    """`more` goes into the manifest. Rank 0 calls `afterwards` once the save counts."""
    background.wait()
    group = session.axes.group("world")
    with modes.eager():
        session.catch_up()
        source = session.source  # it may refuse, and then no folder is made
    with modes.eager(), ExitStack() as stack:
        stack.enter_context(locked(group, folder))
        # Reading a lazy weight draws its values, so then each is read once, and in the model's order.
        draws = not isinstance(source, State) and any(group.exchange(bool(undrawn(source, session.model)), "a save"))
        work = _Save(session, folder, more, standalone or draws, afterwards)
        if in_background and isinstance(source, State):
            on_all(group, work.what, lambda: work.copy(session))
            work.held = stack.pop_all()
            return background.start(work.finish, session.axes.world, session.note)
        background.free_copy(session)
        with _undoing_draws(draws):
            work.finish(group)
        is_lazy = not all(residence.is_resident(w) for w in session.model.weights.values() if w.is_parameter)
        if not isinstance(source, State) and any(group.exchange(is_lazy, "the choice of a source")):
            load(session, opened(session, folder))  # the only place that has the values which were drawn
    return PendingSave()


class _Save:
    """Making one settles what is written. After `copy`, training may go on while it is finished."""

    def __init__(
        self,
        session: Stateful,
        folder: Path,
        more: Mapping[str, Any],
        standalone: bool,
        afterwards: Callable[[], None] | None,
    ) -> None:
        group, source = session.axes.group("world"), session.source
        self.what, self.held = f"saving {folder}", ExitStack()
        self._folder, self._afterwards, self._ledger = folder.absolute(), afterwards, frozen.ledger_of(session)
        self._order = more.get("serial", 0), source.counters.updates
        self._token = on_first(group, self.what, self._begin)
        entries: list[Entry] = []
        on_all(
            group, self.what, lambda: entries.extend(entries_of(source, session.model, session.optimizer, group.rank))
        )
        self._reuse = frozen.Reuse() if standalone else frozen.choose(session, entries, self.what)
        left_out = self._reuse.left_out
        self._entries = [
            (part, pieces) for part, pieces in entries if part.slot != "param" or part.name not in left_out
        ]
        self._content = json.loads(json.dumps({**_described(session), **more}))  # a copy, as the counts go on
        if left_out:
            self._content["base"] = bases.described(left_out, folder)
        for place in sorted({file.path.parent for file in bases.files_of(left_out.values())} - {folder.resolve()}):
            session.note(
                f"checkpoints now leave out the frozen weights that are in {place}, and need those files to load; "
                "save(path, standalone=True) writes one that does not"
            )

    def _begin(self) -> str:
        self._folder.mkdir(parents=True, exist_ok=True)
        manifest.drop_unfinished(self._folder)
        return secrets.token_hex(4)

    def copy(self, session: Stateful) -> None:
        self._entries = background.copied(session, self._entries)

    def finish(self, group: Group) -> None:
        with self.held:
            try:
                written = on_all(group, self.what, lambda: self._write(group.rank))
                own, apart = ({name: line for each in written for name, line in each[kind].items()} for kind in (0, 1))
                content = self._content | {"shards": own | apart}
                on_first(group, self.what, lambda: manifest.commit(self._folder, content))
            except CheckpointError:
                on_first(group, self.what, lambda: manifest.drop_unfinished(self._folder))
                raise
            self._reuse.saved(self._ledger, self._folder, apart)
            if self._afterwards:
                on_first(group, f"tidying up after {self.what}", self._afterwards)

    def _write(self, rank: int) -> list[dict[str, Any]]:
        """The manifest's lines for this rank's shard, and for that of the frozen weights."""
        files: tuple[list[Entry], list[Entry]] = [], []
        for part, pieces in self._entries:
            files[part.slot == "param" and part.name in self._reuse.apart].append((part, pieces))
        self._folder.mkdir(parents=True, exist_ok=True)  # where it is not shared, the commit says so
        names = manifest.shard_name(self._token, rank), manifest.shard_name(f"{self._token}f", rank)
        return [
            {name: shards.write(self._folder / name, entries, self._order)} if entries else {}
            for name, entries in zip(names, files)
        ]


@contextmanager
def _undoing_draws(draws: bool) -> Iterator[None]:
    """Lazy weights draw from the global generators, on this rank alone.

    Without any, the generators are left alone, since a data loader's thread may be drawing too.
    """
    generators = snapshots.generators() if draws else None
    try:
        yield
    finally:
        if generators is not None:
            snapshots.set_generators(generators)


def _described(session: Stateful) -> dict[str, Any]:
    optimizer = session.optimizer
    for member in (each for each in optimizer.members if each.has_own_step) if optimizer else ():
        session.note(
            f"this {member.name} has a step() of its own, and a checkpoint has only its accumulators; save any other "
            "state, such as a count of steps or an inner optimizer's, yourself"
        )
    return {
        "written_by": {"version": __version__, "mesh": session.axes.mesh.to_dict()},
        "keys": session.model.keys,
        "trained": sorted(frozen.trained(session)),
        "counters": asdict(session.source.counters),
        "optimizer": optimizer
        and {
            "class": optimizer.name,
            "opaque": optimizer.is_opaque,
            **_rates(optimizer),
            **({"others": list(map(_rates, optimizer.members[1:]))} if optimizer.members[1:] else {}),
        },
    }


def _rates(optimizer: Optimizer) -> dict[str, Any]:
    rates = {"rate": optimizer.learning_rate(), "first_rate": optimizer.first_rate}
    return rates | {"schedule": schedule_state(optimizer)}
