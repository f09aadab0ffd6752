"""Going on from a saved training state. Every rank makes the same calls."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from autostrategy.backend import modes, tensors
from autostrategy.backend.state import snapshots
from autostrategy.backend.state.optimizers import Optimizer
from autostrategy.checkpoint import background, frozen, manifest, rotation
from autostrategy.checkpoint.bases import files_of
from autostrategy.checkpoint.collective_io import on_all, on_first
from autostrategy.checkpoint.entries import OPAQUE
from autostrategy.checkpoint.paths import as_path
from autostrategy.checkpoint.plain import reading
from autostrategy.checkpoint.plain.key_map import Rename, Transpose
from autostrategy.checkpoint.pretrained import Pretrained
from autostrategy.checkpoint.reader import Checkpoint
from autostrategy.checkpoint.restored import Restored, fits
from autostrategy.checkpoint.stateful import Stateful
from autostrategy.compiler.pass_manager import known_passes
from autostrategy.errors import CheckpointError
from autostrategy.graph.storage import EMA
from autostrategy.runtime.state.sources import Counters, ModelSource, Source


def load_any(
    session: Stateful, path: Path, strict: bool, load_optimizer: bool, rename: Rename, transpose: Transpose, base: Any
) -> None:
    """A checkpoint or ordinary weights, with the arguments of `Engine.load`."""
    places = [] if base is None else base if isinstance(base, list | tuple) else [base]
    if weights := _weights_at(session, path):
        if places:
            raise CheckpointError(f"{weights} is not a checkpoint, and has no base; leave out base")
        _load_weights(session, weights, strict, rename, transpose)
        return
    checkpoint = opened(session, path, [as_path(place, "base") for place in places])
    if rename is not None or transpose is not None:
        raise CheckpointError(f"{path} is a checkpoint, which has the model's own keys; leave out rename and transpose")
    load(session, checkpoint, strict, load_optimizer)


def _weights_at(session: Stateful, path: Path) -> Path | None:
    """The ordinary weights file or index that `path` means. A checkpoint in the same folder comes first."""

    def find() -> str | None:
        found = None if (path / manifest.NAME).exists() or rotation.saved(path) else reading.find(path)
        if found is None and path.is_file() and path.name != manifest.NAME:
            raise CheckpointError(
                f"{path} is of no kind that can be loaded; pass a checkpoint's folder, a .safetensors or .pdparams "
                "file, or an index of such files"
            )
        return None if found is None else str(found.relative_to(path))

    background.wait()
    found = on_first(session.axes.group("world"), f"reading {path}", find)
    return None if found is None else path / found


def _load_weights(session: Stateful, path: Path, strict: bool, rename: Rename, transpose: Transpose) -> None:
    """From ordinary files. The optimizer starts afresh."""
    found: list[Pretrained] = []

    def check() -> int:
        found.append(Pretrained(path, session.compiler.model, rename, transpose))
        return found[0].fingerprint

    session.catch_up()
    if len(set(on_all(session.axes.group("world"), f"reading {path}", check))) > 1:
        raise CheckpointError(f"the ranks find different weights at {path}; give all the same files")
    problems = found[0].mismatches()
    if not found[0].names or (problems and strict):
        otherwise = ", or load what fits with strict=False" if found[0].names else ""
        raise CheckpointError(
            f"{path} does not fit the model: {problems or 'rename leaves out every key'}; describe the file's keys "
            f"with rename and transpose{otherwise}"
        )
    if problems:
        session.note(f"{path} is loaded in part: {problems}")
    _restore(session, found[0], load_optimizer=False, goes_on=False)


def opened(session: Stateful, path: Path, bases: Sequence[Path] = ()) -> Checkpoint:
    """The checkpoint at `path`, once the ranks have checked all of it between them.

    A base that has moved is looked for in `bases`, or else among the files that the session has loaded.
    """
    background.wait()
    group, what = session.axes.group("world"), f"reading {path}"
    found: list[Checkpoint] = []

    def check() -> str:
        folder = rotation.find(path)
        loaded = dict.fromkeys(file.path.parent for file in files_of(frozen.ledger_of(session).references.values()))
        is_lost = loaded and not bases and manifest.first_missing(folder, manifest.read(folder))
        found.append(Checkpoint(folder, group.rank, group.size, list(loaded) if is_lost else bases))
        return str(found[0].manifest["sha256"])

    if len(set(on_all(group, what, check))) > 1:
        raise CheckpointError(f"the ranks find different checkpoints at {path}; give all the same, shared folder")
    found[0].check_complete()
    return found[0]


def load(session: Stateful, checkpoint: Checkpoint, strict: bool = True, load_optimizer: bool = True) -> None:
    optimizer, saved = session.optimizer, checkpoint.manifest["optimizer"]
    problems = _mismatches(session, checkpoint)
    if problems and strict:
        raise CheckpointError(
            f"{checkpoint.folder} is for another model: {_listed(problems)}; build the model that was saved, or "
            "load what fits with strict=False"
        )
    goes_on = bool(load_optimizer and optimizer and saved)
    if goes_on and optimizer and (saved["class"], saved["opaque"]) != (optimizer.name, optimizer.is_opaque):
        goes_on = False
        problems.append(f"it holds the state of another optimizer ({saved['class']}) than this {optimizer.name}")
        if strict:
            raise CheckpointError(f"{checkpoint.folder}: {problems[-1]}; pass load_optimizer=False for the weights")
    if problems:
        session.note(f"{checkpoint.folder} is loaded in part: {_listed(problems)}")
    _restore(session, checkpoint, load_optimizer, goes_on)


def _restore(session: Stateful, checkpoint: Checkpoint, load_optimizer: bool, goes_on: bool) -> None:
    """`goes_on` says that the optimizer's state is taken too."""
    model, optimizer, saved = session.model, session.optimizer, checkpoint.manifest["optimizer"]
    with modes.eager():
        counters = (
            _counters(checkpoint) if load_optimizer else Counters(seed=(session.placed or session.source).counters.seed)
        )
        counters.metadata = _records(session, checkpoint)
        loaded = {name for name in model.weights if fits(checkpoint, model, name)}
        unfit = model.weights.keys() - loaded  # a pass may yet add weights that the checkpoint has
        counters.powers = {name: powers for name, powers in counters.powers.items() if goes_on and name not in unfit}
        source = Restored(checkpoint, model, optimizer if goes_on else None, counters, _rest(session, loaded))
        if optimizer and goes_on:
            for member, rates in zip(optimizer.members, [saved, *saved.get("others", ())]):
                _restore_rate(session, member, rates)
        for name in optimizer.hyperparams if optimizer and optimizer.is_opaque else ():
            slots = [slot for slot in checkpoint.slots(name) if goes_on and name in loaded and slot.startswith(OPAQUE)]
            assert optimizer is not None
            optimizer.set_own_state(name, {})
            if slots:  # only the ranks that come to update the weight will read them
                optimizer.park(name, partial(_own_state, checkpoint, name, slots))
        if session.compiler.layout is None:
            source.fill_model()
        session.restore(source)
    frozen.ledger_of(session).loaded(checkpoint, loaded)


def _own_state(checkpoint: Checkpoint, name: str, slots: Sequence[str]) -> dict[str, Any]:
    return {slot.removeprefix(OPAQUE): tensors.from_numpy(checkpoint.read(name, slot)) for slot in slots}


def _records(session: Stateful, checkpoint: Checkpoint) -> dict[str, Any]:
    """What the passes kept. That of a feature which is now off would go stale, and mislead a later export."""
    saved = checkpoint.manifest["counters"]["metadata"]

    def is_among(key: str, passes: Iterable[Any]) -> bool:
        return any(section.startswith(key) for item in passes for section in item.sections)

    running, known = session.compiler.manager.passes, known_passes().values()
    kept = {key: record for key, record in saved.items() if is_among(key, running) or not is_among(key, known)}
    if EMA in saved.keys() - kept.keys():
        session.note(f"{checkpoint.folder} has averages of its weights, which are dropped; set ema.enable to keep them")
    for key in sorted(saved.keys() - kept.keys() - {EMA}):
        session.note(
            f"{checkpoint.folder} was trained with {key}, which this strategy lacks, so its weights are loaded "
            "without masks or rounding; `autostrategy export` writes them with"
        )
    return kept


def _listed(problems: list[str]) -> str:
    return "; ".join(problems[:3]) + (f"; and {len(problems) - 3} more" if len(problems) > 3 else "")


def _mismatches(session: Stateful, checkpoint: Checkpoint) -> list[str]:
    """Tensors outside state_dict() may come and go with the strategy, so only its keys must agree."""
    model, saved = session.compiler.model, checkpoint.manifest["keys"]
    problems = [f"the model has no {key}" for key in saved if key not in model.keys and key not in model.dropped]
    for key, name in model.keys.items():
        if not checkpoint.slots(name):
            problems.append(f"the checkpoint has no {key}")
        elif not fits(checkpoint, model, name):
            shapes = list(checkpoint.describe(name)[1]), list(model.weights[name].shape)
            problems.append(f"{key} was saved with shape {shapes[0]} but has {shapes[1]}")
        elif saved.get(key, name) != name:
            problems.append(f"{key} is tied to {name} in the model but not in the checkpoint")
    return problems


def _counters(checkpoint: Checkpoint) -> Counters:
    saved = checkpoint.manifest["counters"]
    counters = Counters(**{field.name: saved[field.name] for field in fields(Counters) if field.name in saved})
    counters.powers = {name: (first, second) for name, (first, second) in counters.powers.items()}
    return counters


def _rest(session: Stateful, loaded: set[str]) -> Source:
    """Where the other weights come from. The old state is let go unless it alone has some, to save its memory."""
    if session.placed is not None and loaded.issuperset(session.placed.bucket_of):
        return ModelSource(session.model, None, session.axes.world, 0)
    session.catch_up()
    return session.source


def _restore_rate(session: Stateful, optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    was, now = snapshots.schedule_kind(saved["schedule"]), snapshots.schedule_kind(schedule_state(optimizer))
    if was != now:
        session.note(f"the checkpoint was trained with {was}, so {now} is left as it is")
    elif optimizer.schedule is not None:
        snapshots.set_schedule_state(optimizer.schedule, saved["schedule"])
    elif saved["rate"] != saved["first_rate"] or saved["first_rate"] == optimizer.first_rate:
        optimizer.set_rate(saved["rate"])  # otherwise the user has edited a rate that was never changed in training


def schedule_state(optimizer: Optimizer) -> dict[str, Any] | None:
    return None if optimizer.schedule is None else snapshots.schedule_state(optimizer.schedule)
