"""One call of `fit`: its loop, its checkpoints, and resuming from them."""

import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from paddle.optimizer.lr import ReduceOnPlateau

from autostrategy.backend.callbacks import Callbacks, Host
from autostrategy.backend.state import snapshots
from autostrategy.checkpoint import lock, rotation
from autostrategy.checkpoint.collective_io import on_first
from autostrategy.checkpoint.load import load, opened
from autostrategy.checkpoint.save import save
from autostrategy.engine.batch import Batch
from autostrategy.engine.data.batches import Batches
from autostrategy.engine.fit import evaluation
from autostrategy.engine.fit.evaluation import History, Logs
from autostrategy.engine.fit.progress import Progress
from autostrategy.engine.fit.resume_state import ResumeState, history_of, storable
from autostrategy.engine.metrics import Metrics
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
    valid: Batches | None
    metrics: Metrics
    notify: Callbacks
    saves: Saves
    at: ResumeState

    def __post_init__(self) -> None:
        self.history, self._serial = History(), 0
        self._group = self.session.axes.group("world")
        self._data = [self.batches] if self.valid is None else [self.batches, self.valid]
        self._at_epoch_start = self._drawn()
        self._generators: dict[str, Any] | None = None  # to go on with

    def locked(self) -> AbstractContextManager[None]:
        """Makes the folder too, since one that cannot be made should not show only after an epoch."""
        return nullcontext() if self.saves.folder is None else lock.locked(self._group, self.saves.folder)

    def resume(self, path: Path | None) -> bool:
        """Load `path`, or else the newest checkpoint of this call. Returns whether the call has work left."""
        calls, newest = len(self.at.earlier), path or self._newest()[1]
        if newest is None:
            return True
        checkpoint = opened(self.session, newest)
        saved = ResumeState.of(checkpoint.manifest.get("fit") or {})
        if path is None and len(saved.earlier) < calls:
            return True  # an earlier call left it
        load(self.session, checkpoint)
        if path is None and len(saved.earlier) > calls:
            self.session.note(f"{checkpoint.folder} is from a later call of fit, so call {calls + 1} is skipped")
            self.at.history = saved.earlier[calls]
            self.history = history_of(self.at.history)
            self._skip_passes()
            return False
        if saved.batch_size and self.at.batch_size:
            saved.step = saved.step * saved.batch_size // self.at.batch_size
        self.at = replace(saved, batch_size=self.at.batch_size, earlier=self.at.earlier)
        self.history = history_of(saved.history)
        self._generators = saved.own_generators(self._group, self.session.strategy.split_data)
        self._skip_passes()
        self.session.note(
            f"resuming from {checkpoint.folder}, after {saved.epoch} epochs and {saved.step} steps; "
            "pass resume=False to start afresh"
        )
        return True

    def _skip_passes(self) -> None:
        self.batches.skip_passes(len(self.at.history))
        if self.valid is not None:
            self.valid.skip_passes(sum("val_step" in logs for logs in self.at.history))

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
                self._report_epoch(logs)
                at.epoch, at.step, at.logs, at.loss_sum, at.samples = epoch + 1, 0, {}, 0.0, 0
                at.history.append(storable(logs))
            self.history.record(epoch, logs)
            self.notify("epoch_end", epoch, logs)
            self._stopping()
            if is_whole and at.epoch % self.saves.epochs == 0:
                self._save(rotation.name_for(epoch))
        self._go_on_drawing("now")
        self.notify("train_end", logs)
        self._save(rotation.FINAL)

    def _epoch(self, progress: Progress) -> bool:
        """Returns whether it reached the end."""
        at = self.at
        self._go_on_drawing("start" if at.step else "now")
        self._at_epoch_start = self._drawn()
        self.notify("epoch_begin", at.epoch, {})
        self.metrics.reset()
        with self.batches.opened(at.step) as batches:
            if at.step:
                self.metrics.restore(at.metrics)
                self._go_on_drawing("now")
            self._generators = None
            for batch in batches:
                self._update(batch, progress)
                if self._stopping():
                    return at.step == self.batches.steps
        if not at.step:
            raise ModelError(f"the dataset gave no samples in epoch {at.epoch + 1}; its __iter__ must start afresh")
        return True

    def _update(self, batch: Batch, progress: Progress) -> None:
        at, optimizer, every = self.at, self.session.optimizer, self.saves.updates
        assert optimizer is not None
        self.notify("train_batch_begin", at.step, at.logs)
        logs: Logs = {"epoch": at.epoch, "step": at.step + 1, "lr": optimizer.learning_rate()} | self.run(batch)
        at.step, at.logs = at.step + 1, logs
        if not self.session.skipped:  # an overflow's loss may not be finite
            at.loss_sum, at.samples = at.loss_sum + logs["loss"] * logs["batch_size"], at.samples + logs["batch_size"]
        if optimizer.schedule and not isinstance(optimizer.schedule, ReduceOnPlateau) and not self.notify.tick_schedule:
            optimizer.schedule.step()
        progress.advance(at.step, logs["batch_size"], evaluation.shown(logs, self.metrics, self.session.model.logged))
        self.notify("train_batch_end", at.step - 1, logs)
        if every and self.session.source.counters.updates % every == 0:
            self._save(rotation.name_for(at.epoch, at.step))

    def _report_epoch(self, logs: Logs) -> None:
        """Give a schedule that watches the loss its one value. It never gets losses of both kinds."""
        schedule = self.session.optimizer and self.session.optimizer.schedule
        if not isinstance(schedule, ReduceOnPlateau):
            return
        if "val_loss" in logs:
            schedule.step(logs["val_loss"])
        elif self.at.samples and (self.valid is None or "val_step" in logs):
            schedule.step(self.at.loss_sum / self.at.samples)

    def _drawn(self) -> dict[str, Any]:
        return snapshots.generators() | {"data": [each.state() for each in self._data]}

    def _go_on_drawing(self, ctx: str) -> None:
        if self._generators is not None:
            for each, state in zip(self._data, self._generators[ctx].get("data", ())):
                each.restore(state)
            snapshots.set_generators(self._generators[ctx])

    def _stopping(self) -> bool:
        """A callback may decide on one rank alone, as by its clock."""
        if self.notify:
            wishes = self._group.exchange(bool(self.host.stop_training), "the decision to stop")
            self.host.stop_training = any(wishes)
        return self.host.stop_training

    def position(self) -> dict[str, Any]:
        """For the manifest. Every rank must ask."""
        own = self._generators or {"start": self._at_epoch_start, "now": self._drawn()}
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
        saved = on_first(
            self._group, f"reading {folder}", lambda: [(n, p.name) for n, p in rotation.saved(folder)[-1:]]
        )
        return (saved[0][0], folder / saved[0][1]) if saved else (0, None)

    def _save(self, name: str) -> None:
        folder, keep = self.saves.folder, self.saves.keep
        if folder is not None:
            self._serial = (self._serial or self._newest()[0]) + 1  # the folder is ours, so it is read only once
            save(self.session, folder / name, {"serial": self._serial, **self.position()})
            on_first(self._group, f"pruning {folder}", lambda: rotation.prune(folder, keep))
