"""One call of `fit`: its loop, its checkpoints, and resuming from them."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autostrategy.backend import snapshots
from autostrategy.backend.callbacks import Callbacks, Host
from autostrategy.checkpoint import series
from autostrategy.checkpoint.together import on_first
from autostrategy.engine import checkpoints, loops
from autostrategy.engine.batch import Batch
from autostrategy.engine.data.batches import Batches
from autostrategy.engine.loops import History, Logs
from autostrategy.engine.metrics import Metrics
from autostrategy.engine.position import Position, history_of, storable
from autostrategy.engine.progress import Progress
from autostrategy.engine.session import Session
from autostrategy.errors import ModelError


@dataclass(frozen=True)
class Saves:
    folder: Path | None
    epochs: int  # between saves
    updates: int | None
    keep: int | None


@dataclass
class Fit:
    session: Session
    host: Host
    run: Callable[[Batch], Logs]
    validate: Callable[[int], Logs]  # gives nothing after the epochs that have no validation
    batches: Batches
    metrics: Metrics
    notify: Callbacks
    saves: Saves
    at: Position

    def __post_init__(self) -> None:
        self.history = History()
        self._group = self.session.axes.group("world")
        self._at_epoch_start = snapshots.generators()
        self._generators: dict[str, Any] | None = None  # to go on with
        if folder := self.saves.folder:  # a folder that cannot be made should not show only after an epoch
            on_first(self._group, f"making {folder}", lambda: folder.mkdir(parents=True, exist_ok=True))

    def resume(self, path: Path | None) -> bool:
        """Load `path`, or else the newest checkpoint of this call. Returns whether the call has work left."""
        calls, newest = len(self.at.earlier), path or self._newest()[1]
        if newest is None:
            return True
        checkpoint = checkpoints.opened(self.session, newest)
        saved = Position.of(checkpoint.manifest.get("fit") or {})
        if path is None and len(saved.earlier) < calls:
            return True  # an earlier call left it
        checkpoints.load(self.session, checkpoint)
        if path is None and len(saved.earlier) > calls:
            self.session.note(f"{checkpoint.folder} is from a later call of fit, so call {calls + 1} is skipped")
            self.at.history = saved.earlier[calls]
            self.history = history_of(self.at.history)
            return False
        if saved.batch_size and self.at.batch_size:
            saved.step = saved.step * saved.batch_size // self.at.batch_size
        self.at = replace(saved, batch_size=self.at.batch_size, earlier=self.at.earlier)
        self.history, self._generators = history_of(saved.history), saved.own_generators(self._group)
        self.session.note(
            f"resuming from {checkpoint.folder}, after {saved.epoch} epochs and {saved.step} steps; "
            "pass resume=False to start afresh"
        )
        return True

    def train(self, epochs: int, log_freq: int, verbose: int) -> None:
        at, steps = self.at, self.batches.steps
        self.notify("train_begin", {})
        self.notify.restore(at.callbacks)
        logs: Logs = at.history[-1] if at.history else {}
        while at.epoch < epochs and not at.stopped and not self.host.stop_training:
            epoch, later = at.epoch, (epochs - at.epoch - 1) * (steps or 0)
            with Progress(f"epoch {epoch + 1}/{epochs}", steps, later, log_freq, verbose) as progress:
                is_whole = self._epoch(progress)
            logs = dict(at.logs)
            if is_whole:
                was_stopping = self.host.stop_training
                logs |= {f"val_{name}": value for name, value in self.validate(epoch).items()}
                at.stopped = self._stopping() and not was_stopping
                at.epoch, at.step, at.logs = epoch + 1, 0, {}
                at.history.append(storable(logs))
            self.history.record(epoch, logs)
            self.notify("epoch_end", epoch, logs)
            self._stopping()
            if is_whole and at.epoch % self.saves.epochs == 0:
                self._save(series.name_for(epoch))
        self._go_on_drawing("now")
        self.notify("train_end", logs)
        self._save(series.FINAL)

    def _epoch(self, progress: Progress) -> bool:
        """Returns whether it reached the end."""
        at, optimizer, every = self.at, self.session.optimizer, self.saves.updates
        assert optimizer is not None
        self._go_on_drawing("start" if at.step else "now")
        self._at_epoch_start = snapshots.generators()
        self.notify("epoch_begin", at.epoch, {})
        self.metrics.reset()
        batches = self.batches.starting_at(at.step)
        if at.step:
            self.metrics.restore(at.metrics)
            self._go_on_drawing("now")
        self._generators = None
        for batch in batches:
            self.notify("train_batch_begin", at.step, at.logs)
            logs: Logs = {"epoch": at.epoch, "step": at.step + 1, "lr": optimizer.learning_rate()} | self.run(batch)
            at.step, at.logs = at.step + 1, logs
            if not self.notify.tick_schedule:
                optimizer.tick(logs["loss"])
            progress.advance(at.step, logs["batch_size"], loops.shown(logs, self.metrics, self.session.model.logged))
            self.notify("train_batch_end", at.step - 1, logs)
            if every and self.session.source.counters.updates % every == 0:
                self._save(series.name_for(at.epoch, at.step))
            if self._stopping():
                return at.step == self.batches.steps
        if not at.step:
            raise ModelError(f"the dataset gave no samples in epoch {at.epoch + 1}; its __iter__ must start afresh")
        return True

    def _go_on_drawing(self, moment: str) -> None:
        if self._generators is not None:
            snapshots.set_generators(self._generators[moment])

    def _stopping(self) -> bool:
        """A callback may decide on one rank alone, as by its clock."""
        if self.notify:
            wishes = self._group.exchange(bool(self.host.stop_training), "the decision to stop")
            self.host.stop_training = any(wishes)
        return self.host.stop_training

    def position(self) -> dict[str, Any]:
        """For the manifest. Every rank must ask."""
        own = self._generators or {"start": self._at_epoch_start, "now": snapshots.generators()}
        is_shared = len(set(self._group.exchange(zlib.crc32(repr(own).encode()), "the random states"))) == 1
        at = replace(
            self.at,
            logs=storable(self.at.logs),
            metrics=self.metrics.state() if self.at.step else {},
            callbacks=self.notify.state(),
            generators=[own] if is_shared else self._group.exchange(own, "the random states"),
        )
        return {"fit": vars(at)}

    def _newest(self) -> tuple[int, Path | None]:
        """The serial number and the folder of the last save, as rank 0 sees them."""
        folder = self.saves.folder
        if folder is None:
            return 0, None
        saved = on_first(self._group, f"reading {folder}", lambda: [(n, p.name) for n, p in series.saved(folder)[-1:]])
        return (saved[0][0], folder / saved[0][1]) if saved else (0, None)

    def _save(self, name: str) -> None:
        folder, keep = self.saves.folder, self.saves.keep
        if folder is not None:
            serial = self._newest()[0] + 1
            checkpoints.save(self.session, folder / name, {"serial": serial, **self.position()})
            on_first(self._group, f"pruning {folder}", lambda: series.prune(folder, keep))
