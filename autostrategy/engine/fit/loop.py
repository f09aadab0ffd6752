"""One call of `fit`: its loop, its checkpoints, and resuming from them."""

import math
import os
import sys
import zlib
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Protocol

from paddle.optimizer.lr import ReduceOnPlateau

from autostrategy.backend.callbacks import Callbacks, Host
from autostrategy.backend.capture.tracer import LayerModel
from autostrategy.backend.state import snapshots
from autostrategy.checkpoint import background, lock, rotation
from autostrategy.checkpoint.collective_io import on_first
from autostrategy.checkpoint.load import load, opened
from autostrategy.checkpoint.paths import as_path
from autostrategy.checkpoint.save import save
from autostrategy.engine import script, weight_blocks
from autostrategy.engine.batch import Batch
from autostrategy.engine.data.batches import Batches, check_counts
from autostrategy.engine.fit import evaluation
from autostrategy.engine.fit.evaluation import History
from autostrategy.engine.fit.progress import Progress
from autostrategy.engine.fit.resume_state import ResumeState, history_of, storable
from autostrategy.engine.fit.throughput import Throughput
from autostrategy.engine.runner import Logs, Runner
from autostrategy.errors import ModelError
from autostrategy.launch import termination


class FitHost(Host, Protocol):
    history: History


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """Arguments of `Engine.fit`, under their names there."""

    batch_size: int | None
    epochs: int
    log_freq: int
    verbose: int
    valid_freq: int
    save_dir: str | None
    save_freq: int
    save_steps: int | None
    keep: int | None
    save_in_background: bool
    peak_flops: float | None
    resume: bool | str | os.PathLike[str]

    def __post_init__(self) -> None:
        check_counts(epochs=self.epochs or 1, save_freq=self.save_freq, valid_freq=self.valid_freq)
        check_counts(keep=self.keep, save_steps=self.save_steps)
        if self.save_dir is None and (self.keep or self.save_steps):
            raise ModelError("keep and save_steps need a folder to save in; pass save_dir")
        if self.save_dir is None and self.save_in_background:
            raise ModelError("save_in_background needs a folder to save in; pass save_dir")
        peak = self.peak_flops
        if peak is not None and not (isinstance(peak, Real) and 1 < float(peak) < math.inf):
            raise ModelError(f"peak_flops is {peak!r}; pass the FLOP/s of one device, such as 312e12")


@dataclass
class Fit:
    runner: Runner
    host: FitHost
    batches: Batches
    valid: Batches | None
    notify: Callbacks
    options: FitOptions
    finished: dict[Path, list[list[Logs]]]  # the histories of the engine's calls so far, by save_dir

    def __post_init__(self) -> None:
        self.session, self.metrics, save_dir = self.runner.session, self.runner.metrics, self.options.save_dir
        # A command that runs the script to get at its model leaves the script's checkpoints alone.
        self._folder = None if save_dir is None or script.is_watched() else as_path(save_dir, "save_dir")
        self._earlier = self.finished.setdefault(self._folder.resolve(), []) if self._folder else []
        self.at = ResumeState(batch_size=self.options.batch_size, earlier=[*self._earlier])
        self.history, self._serial = History(), 0
        self._group = self.session.axes.group("world")
        self._data = [self.batches] if self.valid is None else [self.batches, self.valid]
        self._at_epoch_start = self._drawn()
        self._generators: dict[str, Any] | None = None  # to go on with
        self._termination, self._last_saved = termination.Termination(), ""
        self._throughput, self._is_warm = Throughput(self.session, self.options.peak_flops), False
        # The gradient's norm takes all ranks, and scripts often give only rank 0 a progress line.
        is_read = bool(self.options.verbose or self.notify)
        wishes = self._group.exchange([int(max(self.options.log_freq, 1)), is_read], "the choice of the logged steps")
        self._log_every = wishes[0][0] if any(wish[1] for wish in wishes) else 0

    def run(self) -> None:
        if isinstance(self.session.model, LayerModel):
            self.session.model.start_training()
        resume, has_work = self.options.resume, True
        background.wait()
        with ExitStack() as stack:
            if self._folder is not None:
                stack.enter_context(termination.deferred(self._termination))
                # The lock makes the folder too, since one that cannot be made should not show only after an epoch.
                stack.enter_context(lock.locked(self._group, self._folder))
            stack.enter_context(background.finishing())
            if resume and not script.is_watched():
                has_work = self._resume(None if resume is True else as_path(resume, "resume"))
            self.host.history, self.host.stop_training = self.history, False
            if has_work:
                self._train()
        self._earlier.append(self.at.history)
        self.runner.signature.switch("train")

    def _resume(self, path: Path | None) -> bool:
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

    def _train(self) -> None:
        at, epochs = self.at, self.options.epochs
        log_freq, verbose = self.options.log_freq, 0 if self.notify.show_progress else self.options.verbose
        self.notify("train_begin", {})
        self.notify.restore(at.callbacks)
        logs: Logs = at.history[-1] if at.history else {}
        while at.epoch < epochs and not at.stopped and not self.host.stop_training:
            self.batches.measure()
            steps = self.batches.steps
            epoch, later = at.epoch, (epochs - at.epoch - 1) * (steps or 0)
            with Progress(f"epoch {epoch + 1}/{epochs}", steps, later, log_freq, verbose) as progress:
                is_whole = self._epoch(progress)
            logs = dict(at.logs)
            if is_whole:
                was_stopping = self.host.stop_training
                if self.valid is not None and (epoch + 1) % self.options.valid_freq == 0:
                    # Validation that is broken off runs again, and must then draw the same numbers.
                    check = partial(self._end_if_terminated, {"start": self._at_epoch_start, "now": self._drawn()})
                    is_averaged = self.session.strategy.ema.enable
                    with weight_blocks.ema_weights(self.session) if is_averaged else nullcontext():
                        found = evaluation.evaluate(self.runner, self.valid, self.notify, log_freq, verbose, check)
                    logs |= {f"val_{name}": value for name, value in found.items()}
                at.stopped = self._stopping() and not was_stopping
                self._report_epoch(logs)
                at.epoch, at.step, at.logs, at.loss_sum, at.samples = epoch + 1, 0, {}, 0.0, 0
                at.history.append(storable(logs))
            self.history.record(epoch, logs)
            self.notify("epoch_end", epoch, logs)
            self._stopping()
            if is_whole and at.epoch % self.options.save_freq == 0:
                self._save(rotation.name_for(epoch))
        self._go_on_drawing("now")
        self.notify("train_end", logs)
        self._save(rotation.FINAL, is_last=True)

    def _epoch(self, progress: Progress) -> bool:
        """Returns whether it reached the end."""
        at = self.at
        self._go_on_drawing("start" if at.step else "now")
        self._at_epoch_start = self._drawn()
        self.notify("epoch_begin", at.epoch, {})
        self.metrics.reset()
        self._throughput.restart()
        with self.batches.opened(at.step) as batches:
            if at.step:
                self.metrics.restore(at.metrics)
                self._go_on_drawing("now")
            self._generators = None
            for batch in batches:
                self._update(batch, progress)
                self._end_if_terminated()
                if self._stopping():
                    return at.step == self.batches.steps
        if not at.step:
            raise ModelError(f"the dataset gave no samples in epoch {at.epoch + 1}; its __iter__ must start afresh")
        return True

    def _update(self, batch: Batch, progress: Progress) -> None:
        at, optimizer, every = self.at, self.session.optimizer, self.options.save_steps
        assert optimizer is not None
        self.notify("train_batch_begin", at.step, at.logs)
        logs: Logs = {"epoch": at.epoch, "step": at.step + 1, "lr": optimizer.learning_rate()}
        is_last = at.step + 1 == self.batches.steps
        is_logged = bool(self._log_every) and (not self._is_warm or is_last or (at.step + 1) % self._log_every == 0)
        self.session.wants_grad_norm = is_logged
        try:
            logs |= self.runner.run("train", batch)
        finally:
            self.session.wants_grad_norm = False
        figures = self._figures(batch, is_logged)
        progress.figures |= figures
        at.step, at.logs = at.step + 1, logs
        if not self.session.skipped:  # an overflow's loss may not be finite
            at.loss_sum, at.samples = at.loss_sum + logs["loss"] * logs["batch_size"], at.samples + logs["batch_size"]
        for schedule in optimizer.schedules:
            is_ticked = self.notify.tick_schedule and schedule is optimizer.schedule  # by a callback
            if not is_ticked and not isinstance(schedule, ReduceOnPlateau):
                schedule.step()
        progress.advance(at.step, logs["batch_size"], evaluation.shown(logs, self.runner, self.session.model.logged))
        self.notify("train_batch_end", at.step - 1, figures | logs if figures else logs)
        if every and self.session.source.counters.updates % every == 0:
            self._save(rotation.name_for(at.epoch, at.step))

    def _figures(self, batch: Batch, is_logged: bool) -> dict[str, float]:
        """They stay out of the history, which a resumed run must repeat exactly."""
        norm, was_warm, self._is_warm = self.session.grad_norm, self._is_warm, True
        figures = {} if norm is None else {"grad_norm": norm}
        self._throughput.count(batch)
        if not was_warm:  # the first update compiles
            self._throughput.restart()
        return figures | self._throughput.read(batch) if was_warm and is_logged else figures

    def _end_if_terminated(self, generators: dict[str, Any] | None = None) -> None:
        """SIGTERM to any rank ends all, after the same batch."""
        if self._folder is None or not any(self._group.exchange(self._termination.is_requested, "the end of a batch")):
            return
        self._generators, name = generators, rotation.name_for(self.at.epoch, self.at.step)
        if name != self._last_saved:
            self._save(name, is_last=True)
        background.wait()
        self.session.note(f"ending on SIGTERM; the same command goes on from {self._folder / name}")
        self._group.barrier("the end of the job")  # a launcher kills the other ranks soon after the first has gone
        sys.exit(termination.STATUS)

    def _report_epoch(self, logs: Logs) -> None:
        """Give a schedule that watches the loss its one value. It never gets losses of both kinds."""
        schedules = self.session.optimizer.schedules if self.session.optimizer else []
        for schedule in (each for each in schedules if isinstance(each, ReduceOnPlateau)):
            if "val_loss" in logs:
                schedule.step(logs["val_loss"])
            elif self.at.samples and (self.valid is None or "val_step" in logs):
                schedule.step(self.at.loss_sum / self.at.samples)

    def _drawn(self) -> dict[str, Any]:
        return snapshots.generators() | {"data": [each.state() for each in self._data]}

    def _go_on_drawing(self, when: str) -> None:
        if self._generators is not None:
            for each, state in zip(self._data, self._generators[when].get("data", ())):
                each.restore(state)
            snapshots.set_generators(self._generators[when])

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
        folder = self._folder
        if folder is None:
            return 0, None
        saved = on_first(
            self._group, f"reading {folder}", lambda: [(n, p.name) for n, p in rotation.saved(folder)[-1:]]
        )
        return (saved[0][0], folder / saved[0][1]) if saved else (0, None)

    def _save(self, name: str, is_last: bool = False) -> None:
        folder = self._folder
        if folder is None:
            return
        background.wait()
        self._serial = (self._serial or self._newest()[0]) + 1  # the folder is ours, so it is read only once
        with weight_blocks.training_state(self.session):
            save(
                self.session,
                folder / name,
                {"serial": self._serial, **self.position()},
                standalone=False,
                in_background=self.options.save_in_background and not is_last,
                afterwards=partial(rotation.prune, folder.absolute(), self.options.keep),
            )
        self._last_saved = name
