"""The entrance for a `paddle.nn.Layer`."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import paddle

from autostrategy.backend.callbacks import Callbacks, Host
from autostrategy.backend.capture.layers import LayerModel
from autostrategy.backend.state.optimizers import parameters_of
from autostrategy.compiler.pass_manager import Pass
from autostrategy.engine.batch import Batch
from autostrategy.engine.data.batches import Batches, check_counts
from autostrategy.engine.data.shares import SharedBatches
from autostrategy.engine.fit import evaluation
from autostrategy.engine.fit.evaluation import History, Logs
from autostrategy.engine.fit.loop import Fit, Saves
from autostrategy.engine.fit.progress import Progress
from autostrategy.engine.fit.resume_state import ResumeState
from autostrategy.engine.paddle_compat.programs import Programs
from autostrategy.engine.saving import as_path
from autostrategy.engine.session import Session
from autostrategy.engine.static import parallelize
from autostrategy.errors import ModelError


class Engine(Programs, Host):
    """Trains, evaluates and runs a one-device model under a strategy. Every rank makes the same calls."""

    def __init__(
        self,
        model: Any = None,
        loss: Any = None,
        optimizer: Any = None,
        metrics: Any = None,
        cluster: Any = None,
        strategy: Any = None,
        *,
        passes: Sequence[Pass] = (),
    ) -> None:
        if model is None and isinstance(loss, paddle.pir.Value):
            self._trainer = parallelize(loss, optimizer, strategy, passes=passes)
            super().__init__(self._trainer._session, metrics)
            if metrics:
                self._session.note("metrics have no effect without a model; fetch the outputs with run's fetch_list")
        else:
            for name, given in (("model", model), ("loss", loss)):
                if not callable(given) and (given is not None or name == "model"):
                    raise ModelError(f"the {name} is a {type(given).__name__}; pass a paddle.nn.Layer or a function")
            session = Session(LayerModel(model, loss, parameters_of(optimizer)), optimizer, strategy, passes)
            super().__init__(session, metrics)
        if isinstance(cluster, str | os.PathLike):
            self._session.strategy.planner.cluster = os.fspath(cluster)
        elif cluster is not None:
            self._session.note("a Cluster object has no effect; pass the path of a cluster file, or a100 or h100")
        self.optimizer, self.history, self._loss, self._serial = optimizer, History(), loss, {}
        self._fit: Fit | None = None  # the running or the last one
        self._fitted: dict[Path, list[list[Logs]]] = {}  # the histories of the finished ones, by save_dir

    def step(self, inputs: Any, labels: Any = None) -> float:
        """One update from one global batch. Returns the global loss."""
        self._need_model()
        batch = Batch.of(inputs, labels)
        results = self._session.run("train", batch)
        self._saw("train", batch)
        return float(results["loss"].item())

    def dry_run(
        self,
        inputs: Any,
        labels: Any = None,
        world_size: int | None = None,
        rank: int | None = None,
        *,
        device: str | None = None,
        diff: bool = False,
        pir: bool = False,
    ) -> str:
        """The rewritten program and its estimates. Starts no process and allocates no weights."""
        return self._dry_run(Batch.of(inputs, labels), world_size, rank, device, diff=diff, pir=pir)

    def fit(
        self,
        train_data: Any,
        train_sample_split: int | None = None,
        batch_size: int | None = 1,
        epochs: int = 1,
        steps_per_epoch: int | None = None,
        log_freq: int = 10,
        save_dir: str | None = None,
        save_freq: int = 1,
        valid_data: Any = None,
        valid_sample_split: int | None = None,
        valid_freq: int = 1,
        valid_steps: int | None = None,
        collate_fn: Callable[..., Any] | None = None,
        callbacks: Any = None,
        verbose: int = 2,
        nvprof_range: Sequence[int] = (-1, -1),
        *,
        resume: bool | str | os.PathLike[str] = True,
        keep: int | None = None,
        save_steps: int | None = None,
    ) -> History:
        """Train on global batches of `batch_size`, ticking the learning-rate schedule once per update.

        With `save_dir` it saves every `save_freq` epochs and every `save_steps` updates, keeps the newest `keep` of
        those, and goes on from the newest when started again. `resume` is False to start afresh, or a checkpoint.
        """
        session = self._session
        if session.optimizer is None:
            raise ModelError("fit needs an optimizer; pass one to auto.Engine")
        check_counts(epochs=epochs or 1, save_freq=save_freq, valid_freq=valid_freq, keep=keep, save_steps=save_steps)
        if save_dir is None and (keep or save_steps):
            raise ModelError("keep and save_steps need a folder to save in; pass save_dir")
        if tuple(nvprof_range) != (-1, -1):
            session.note("nvprof_range has no effect; set profiler.trace_path in the strategy")
        batches = self._batches(train_data, train_sample_split, batch_size, collate_fn, steps_per_epoch)
        valid = None
        if valid_data is not None:
            valid = self._batches(valid_data, valid_sample_split, batch_size, collate_fn, valid_steps)
        notify = self._callbacks(callbacks, batches, batch_size, verbose, epochs=epochs, save_dir=save_dir)

        def validate(epoch: int) -> Logs:
            is_due = (epoch + 1) % valid_freq == 0
            return self._evaluate(valid, notify, log_freq, verbose) if valid is not None and is_due else {}

        # A command that runs the script to get at its model leaves the script's checkpoints alone.
        folder = None if save_dir is None or Session.watcher else as_path(save_dir, "save_dir")
        earlier = self._fitted.setdefault(folder.resolve(), []) if folder else []
        saves, start = (
            Saves(folder, save_freq, save_steps, keep),
            ResumeState(batch_size=batch_size, earlier=[*earlier]),
        )
        if isinstance(self._session.model, LayerModel):
            self._session.model.start_training()
        run = partial(self._run, "train")
        fit = self._fit = Fit(session, self, run, validate, batches, valid, self._metrics, notify, saves, start)
        with fit.locked():
            has_work = True
            if resume and not Session.watcher:
                has_work = fit.resume(None if resume is True else as_path(resume, "resume"))
            self.history, self.stop_training = fit.history, False
            if has_work:
                fit.train(epochs, log_freq, 0 if notify.show_progress else verbose)
        earlier.append(fit.at.history)
        self._mode = "train"
        return self.history

    def _position(self) -> dict[str, Any]:
        return self._fit.position() if self._fit else {}

    def evaluate(
        self,
        valid_data: Any,
        valid_sample_split: int | None = None,
        batch_size: int | None = 1,
        steps: int | None = None,
        log_freq: int = 10,
        collate_fn: Callable[..., Any] | None = None,
        callbacks: Any = None,
        verbose: int = 2,
    ) -> Logs:
        """The loss and the metrics over the data, with the model in eval mode."""
        batches = self._batches(valid_data, valid_sample_split, batch_size, collate_fn, steps)
        return self._evaluate(batches, self._callbacks(callbacks, batches, batch_size, verbose), log_freq, verbose)

    def _evaluate(self, batches: Batches, notify: Callbacks, log_freq: int, verbose: int) -> Logs:
        progress = Progress("evaluate", batches.steps, 0, log_freq, 0 if notify.show_progress else verbose)
        return evaluation.evaluate(partial(self._run, "eval"), batches, self._metrics, notify, progress)

    def predict(
        self,
        test_data: Any,
        test_sample_split: int | None = None,
        batch_size: int | None = 1,
        steps: int | None = None,
        collate_fn: Callable[..., Any] | None = None,
        callbacks: Any = None,
        verbose: int = 2,
    ) -> list[Any]:
        """For each batch, a list of the model's outputs."""
        batches = self._batches(test_data, test_sample_split, batch_size, collate_fn, steps)
        notify = self._callbacks(callbacks, batches, batch_size, verbose)
        progress = Progress("predict", batches.steps, 0, 10, 0 if notify.show_progress else verbose)
        return evaluation.predict(partial(self._run, "predict"), batches, notify, progress)

    def _callbacks(
        self, callbacks: Any, batches: Batches, batch_size: int | None, verbose: int, **params: Any
    ) -> Callbacks:
        names = ["loss", *self._metrics.names]
        return Callbacks(
            callbacks,
            self,
            batch_size=batch_size,
            steps=batches.steps,
            verbose=verbose,
            metrics=names,
            **params,
        )

    def _batches(
        self, dataset: Any, split: int | None, size: int | None, collate_fn: Any, steps: int | None
    ) -> Batches:
        self._need_model()
        return SharedBatches(self._session, dataset, split, size, collate_fn, steps)

    def _need_model(self) -> None:
        if self._trainer is not None:
            raise ModelError("this engine has a static program and no model; train it with run(feed=...)")
