"""The entrance for a `paddle.nn.Layer`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from autostrategy.backend.capture.parameters import Parameters
from autostrategy.backend.capture.programs import ProgramModel
from autostrategy.backend.capture.tracer import LayerModel
from autostrategy.backend.paddle_sharded import refuse_sharded
from autostrategy.backend.state.optimizers import parameters_of
from autostrategy.checkpoint.background import PendingSave
from autostrategy.checkpoint.export import export_weights
from autostrategy.checkpoint.load import load_any
from autostrategy.checkpoint.paths import as_path
from autostrategy.checkpoint.plain.key_map import Rename, Transpose
from autostrategy.checkpoint.plain.writing import ExportOptions
from autostrategy.checkpoint.save import save
from autostrategy.compiler.pass_manager import Pass
from autostrategy.engine import dry_run_text, offload, script, weight_blocks
from autostrategy.engine import gradients as parts
from autostrategy.engine.data.batches import Batches
from autostrategy.engine.data.shares import SharedBatches
from autostrategy.engine.dry_run import DryRun
from autostrategy.engine.export import export
from autostrategy.engine.fit import evaluation
from autostrategy.engine.fit.evaluation import History, callbacks_for
from autostrategy.engine.fit.loop import Fit, FitOptions
from autostrategy.engine.metrics import Metrics
from autostrategy.engine.paddle_compat.cost import Cost, predicted_cost
from autostrategy.engine.paddle_compat.loader import Loader
from autostrategy.engine.paddle_compat.manual_loop import ManualLoop
from autostrategy.engine.paddle_compat.programs import Programs
from autostrategy.engine.runner import Logs, Runner
from autostrategy.engine.session import Session
from autostrategy.engine.signature import checked_mode
from autostrategy.engine.static import program_session
from autostrategy.errors import ModelError
from autostrategy.runtime.profiler.events import Profiler
from autostrategy.strategy import Strategy


class Engine:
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
        compute_loss: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        """`compute_loss(model, batch)` takes the place of `loss`, and calls the model as it needs to be called."""
        self._session = session_for(model, loss, optimizer, metrics, strategy, passes, compute_loss)
        self._runner = Runner(self._session, Metrics(metrics))
        self._manual_loop, self._programs = ManualLoop(self._runner), Programs(self._runner)
        if isinstance(cluster, str | os.PathLike):
            self._session.strategy.planner.cluster = os.fspath(cluster)
        elif cluster is not None:
            self._session.note("a Cluster object has no effect; pass the path of a cluster file, or a100 or h100")
        self.optimizer, self.history, self.stop_training = optimizer, History(), False
        self._fit: Fit | None = None  # the running or the last one
        self._fitted: dict[Path, list[list[Logs]]] = {}  # the histories of the finished ones, by save_dir

    def step(self, inputs: Any, labels: Any = None) -> float:
        """One update from one global batch. Returns the global loss."""
        self._need_model()
        return self._runner.step(self._runner.batch(inputs, labels))

    def backward(self, inputs: Any, labels: Any = None) -> float:
        """The first half of `step`. Its gradients add to those that no update has used yet. Returns the loss."""
        self._need_model()
        return self._runner.backward(self._runner.batch(inputs, labels))

    def gradients(self) -> dict[str, np.ndarray]:
        """Copies of the whole gradients, unscaled and not yet clipped. Every rank must call it."""
        return parts.gradients(self._session)

    def update(self, gradients: Mapping[str, Any] | None = None) -> None:
        """The second half of `step`, which uses the gradients up. Any that are given replace those of `backward`."""
        parts.update(self._session, gradients)

    def clear_grad(self) -> None:
        """Drop the gradients of `backward` without an update."""
        self._session.waiting = None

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
        batch = self._runner.batch(inputs, labels)
        return dry_run_text.text(DryRun(self._session, batch, world_size, rank, device), diff, pir)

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
        save_in_background: bool = False,
        peak_flops: float | None = None,
    ) -> History:
        """Train on global batches of `batch_size`, ticking the learning-rate schedule once per update.

        With `save_dir` it saves every `save_freq` epochs and every `save_steps` updates, keeps the newest `keep` of
        those, and goes on from the newest when started again. `resume` is False to start afresh, or a checkpoint.
        On SIGTERM it saves and ends the process. `peak_flops` is one device's FLOP/s, of which the logs show the share.
        """
        if self._session.optimizer is None:
            raise ModelError("fit needs an optimizer; pass one to auto.Engine")
        options = FitOptions(
            batch_size=batch_size,
            epochs=epochs,
            log_freq=log_freq,
            verbose=verbose,
            valid_freq=valid_freq,
            save_dir=save_dir,
            save_freq=save_freq,
            save_steps=save_steps,
            keep=keep,
            save_in_background=save_in_background,
            peak_flops=peak_flops,
            resume=resume,
        )
        if tuple(nvprof_range) != (-1, -1):
            self._session.note("nvprof_range has no effect; set profiler.trace_path in the strategy")
        batches = self._batches(train_data, train_sample_split, batch_size, collate_fn, steps_per_epoch)
        valid = None
        if valid_data is not None:
            valid = self._batches(valid_data, valid_sample_split, batch_size, collate_fn, valid_steps)
        notify = callbacks_for(
            self, callbacks, self._runner, batches, batch_size, verbose, epochs=epochs, save_dir=save_dir
        )
        self._fit = Fit(self._runner, self, batches, valid, notify, options, self._fitted)
        self._fit.run()
        return self.history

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
        notify = callbacks_for(self, callbacks, self._runner, batches, batch_size, verbose)
        return evaluation.evaluate(self._runner, batches, notify, log_freq, verbose)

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
        notify = callbacks_for(self, callbacks, self._runner, batches, batch_size, verbose)
        return evaluation.predict(self._runner, batches, notify, verbose)

    @property
    def strategy(self) -> Strategy:
        """A copy of the strategy. To train under another, make a new engine."""
        return Strategy(self._session.strategy)

    @property
    def grad_norm(self) -> float | None:
        """The last update's global gradient norm, where clipping computed one."""
        return self._session.grad_norm

    @property
    def updates(self) -> int:
        """The updates so far, those before a loaded checkpoint too. Every rank must ask."""
        return self._session.updates

    @property
    def profiler(self) -> Profiler:
        """This rank's `events`, with `log_events()` and `reset_events()`."""
        return self._session.profiler

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the whole weights. Every rank must call it."""
        return self._session.state_dict()

    def whole_weights(self) -> AbstractContextManager[None]:
        """Within, the model is plain Paddle, and what is written to its weights is kept. Every rank must enter."""
        return weight_blocks.whole_weights(self._session)

    def ema_weights(self) -> AbstractContextManager[None]:
        """Within, the moving averages stand in for the weights. Every rank must enter."""
        return weight_blocks.ema_weights(self._session)

    def save(
        self, path: str | os.PathLike[str], training: bool = True, *, background: bool = False, standalone: bool = False
    ) -> PendingSave | None:
        """Write a checkpoint into the folder `path`. Every rank must call it.

        With `background`, it returns once the state is copied, and the result's `wait()` waits for the files. Unless
        it is `standalone`, it leaves out frozen weights that an earlier checkpoint or a loaded file holds.

        With `training=False`, write the inference model `path`.json and `path`.pdiparams instead, and under `qat` its
        int8 programs too.
        """
        if not training:
            if background:
                raise ModelError("only a checkpoint can be saved in the background; leave out background or training")
            export(self._session, as_path(path), self._runner.signature)
            return None
        position = self._fit.position() if self._fit else {}
        with weight_blocks.training_state(self._session):
            pending = save(self._session, as_path(path), position, standalone=standalone, in_background=background)
        return pending if background else None

    def load(
        self,
        path: str | os.PathLike[str],
        strict: bool = True,
        load_optimizer: bool = True,
        *,
        rename: Rename = None,
        transpose: Transpose = None,
        base: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    ) -> None:
        """Go on from a checkpoint of any layout, or from the newest in fit's `save_dir`. Every rank must call it.

        `base` is where a checkpoint's frozen weights are now, if they have moved.

        `path` may also be plain weights: a .safetensors or .pdparams file, an index of such files, or its folder.
        `rename` turns the model's keys into the file's, and `transpose` names the matrices that the file has the
        other way round.
        """
        self._session.refuse_within_blocks("load")
        load_any(self._session, as_path(path), strict, load_optimizer, rename, transpose, base)

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        rename: Rename = None,
        transpose: Transpose = None,
        dtype: str | None = None,
        trainable_only: bool = False,
        max_shard_size: int | str = "5GB",
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """Write plain weights, one tensor at a time. Every rank must call it.

        `path` is a .safetensors or .pdparams file, or a folder for safetensors shards and their index. `rename` and
        `transpose` are those of `load`.
        """
        options = ExportOptions(
            rename=rename,
            transpose=transpose,
            dtype=dtype,
            trainable_only=trainable_only,
            max_shard_size=max_shard_size,
            metadata=metadata,
        )
        export_weights(self._session, as_path(path), options)

    def offload_states(
        self,
        include: str | Iterable[str] | None = None,
        device: str | None = None,
        pin_memory: bool = False,
        nvme_path: str | os.PathLike[str] | None = None,
    ) -> None:
        """Free the device's memory of the kinds of state in `include`, or of all, until they are needed again.

        `device` is "cpu" or "nvme". Without it they go to host memory, or to a file where that would free nothing
        or `nvme_path` is given.
        """
        offload.offload_states(self._session, include, device, pin_memory, nvme_path)

    def reload_states(self) -> None:
        """Bring back all that `offload_states` moved. Without this call, a batch brings back what it needs."""
        offload.reload_states(self._session)

    # The rest mirrors Paddle's own Engine, and its work is done in paddle_compat.

    def to_mode(self, mode: str) -> None:
        """Choose the mode of `prepare`, `run` and `main_program`."""
        self._runner.signature.mode = checked_mode(mode)

    def prepare(
        self,
        inputs_spec: Any = None,
        labels_spec: Any = None,
        inputs: Any = None,
        labels: Any = None,
        main_program: Any = None,
        startup_program: Any = None,
        mode: str | None = None,
        init_parameters: bool = True,
    ) -> None:
        """Name the arrays that `run` is fed, and compile for them now if their shapes are fixed.

        The programs need not be given: they are found from the model's parameters or from the loss.
        """
        self._manual_loop.prepare(inputs_spec or inputs, labels_spec or labels, mode, init_parameters)

    def dataloader(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool = False,
        drop_last: bool = True,
        collate_fn: Callable[..., Any] | None = None,
        num_workers: int = 0,
        use_buffer_reader: bool = True,
        use_shared_memory: bool = True,
        timeout: int = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        epochs: int = 1,
        steps_per_epoch: int | None = None,
        sample_split: int | None = 1,
        mode: str | None = None,
        places: Any = None,
    ) -> Loader:
        """Global batches for `run`. As in Paddle, each iteration over it is one epoch."""
        if epochs != 1 or places is not None:
            self._session.note("dataloader's epochs and places have no effect; iterate over it once for each epoch")
        return self._manual_loop.dataloader(
            dataset,
            batch_size,
            collate_fn,
            steps_per_epoch,
            sample_split,
            mode,
            shuffle=shuffle,
            drop_last=drop_last,
            num_workers=num_workers,
            use_buffer_reader=use_buffer_reader,
            use_shared_memory=use_shared_memory,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
        )

    def run(
        self,
        data: Any = None,
        feed: Mapping[str, Any] | None = None,
        fetch_list: Sequence[Any] | None = None,
        mode: str | None = None,
    ) -> Logs:
        """One global batch, with an update in train mode. Returns its logs. The caller ticks the schedule."""
        return self._manual_loop.run(data, feed, fetch_list or (), mode)

    def cost(
        self,
        inputs_spec: Any = None,
        labels_spec: Any = None,
        mode: str | None = None,
        *,
        world_size: int | None = None,
    ) -> Cost:
        """The predicted time and memory of one batch: of these shapes, or else of the last or the prepared one."""
        return predicted_cost(self._runner, inputs_spec, labels_spec, mode, world_size)

    def get_dist_main_program(self, mode: str) -> Any:
        """Paddle's ops in this rank's forward and backward pass over one micro-batch. Every rank must ask.

        What the runtime supplies, such as weights and the results of collectives, is an input of the program.
        """
        return self._programs.distributed(mode)

    def get_serial_main_program(self, mode: str) -> Any:
        """The one-device forward program, before any pass."""
        return self._programs.serial(mode)

    def get_dist_startup_program(self, mode: str) -> Any:
        """Empty: the engine places the weights itself."""
        return paddle.static.Program()

    get_serial_startup_program = get_dist_startup_program

    @property
    def main_program(self) -> Any:
        return self.get_dist_main_program(self._runner.signature.mode)

    @property
    def serial_main_program(self) -> Any:
        return self.get_serial_main_program(self._runner.signature.mode)

    @property
    def startup_program(self) -> Any:
        return self.get_dist_startup_program(self._runner.signature.mode)

    serial_startup_program = startup_program

    @property
    def dist_context(self) -> Any:
        raise AttributeError("there is no DistributedContext here; engine.dry_run(...) shows how tensors are placed")

    def get_feed_name_list(self) -> list[str]:
        return self._programs.feed_names()

    def get_feed_list(self) -> list[Any]:
        return [*self.inputs, *self.labels]

    @property
    def feed_vars(self) -> dict[str, list[Any]]:
        """Values of `serial_main_program`, as are those of `fetch_vars`."""
        return self._programs.feed_vars()

    @property
    def fetch_vars(self) -> dict[str, list[Any]]:
        return self._programs.fetch_vars()

    @property
    def inputs(self) -> list[Any]:
        return self.feed_vars["inputs"]

    @property
    def labels(self) -> list[Any]:
        return self.feed_vars["labels"]

    @property
    def _optimizer(self) -> Any:
        """Paddle's callbacks look for it under this name."""
        return self.optimizer[0] if isinstance(self.optimizer, list | tuple) else self.optimizer

    def _batches(
        self, dataset: Any, split: int | None, size: int | None, collate_fn: Any, steps: int | None
    ) -> Batches:
        self._need_model()
        return SharedBatches(self._session, dataset, self._runner.binding(split), size, collate_fn, steps)

    def _need_model(self) -> None:
        if isinstance(self._session.model, ProgramModel):
            raise ModelError("this engine has a static program and no model; train it with run(feed=...)")


def session_for(
    model: Any, loss: Any, optimizer: Any, metrics: Any, strategy: Any, passes: Sequence[Pass], compute_loss: Any
) -> Session:
    """For a Layer, or else for the static program that `loss` is a value of."""
    refuse_sharded(model, "the model")
    if compute_loss is not None and loss is not None:
        raise ModelError("both loss and compute_loss are given; call the loss within compute_loss, and pass only that")
    if model is None and isinstance(loss, paddle.pir.Value):
        session = program_session(loss, optimizer, strategy, passes)
        if metrics:
            session.note("metrics have no effect without a model; fetch the outputs with run's fetch_list")
        return session
    for name, given in (("model", model), ("loss", loss), ("compute_loss", compute_loss)):
        if not callable(given) and (given is not None or name == "model"):
            raise ModelError(f"the {name} is a {type(given).__name__}; pass a paddle.nn.Layer or a function")
    if compute_loss is not None and not Parameters(compute_loss).accept(2):
        raise ModelError("compute_loss is called as compute_loss(model, batch); give it these two parameters")
    traced = LayerModel(model, loss, parameters_of(optimizer), compute_loss=compute_loss, metrics=bool(metrics))
    return Session(traced, optimizer, script.own_strategy(strategy), passes)
