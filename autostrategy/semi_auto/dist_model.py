"""`to_static` and the DistModel that it returns."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

from autostrategy.annotations import eager_loops
from autostrategy.backend.capture.tracer import LayerModel
from autostrategy.backend.paddle_sharded import refuse_sharded
from autostrategy.checkpoint.load import load, opened
from autostrategy.checkpoint.paths import as_path
from autostrategy.checkpoint.save import save
from autostrategy.engine import dry_run_text, script
from autostrategy.engine.batch import Batch
from autostrategy.engine.dry_run import DryRun
from autostrategy.engine.engine import session_for
from autostrategy.engine.metrics import Metrics
from autostrategy.engine.paddle_compat.programs import Programs
from autostrategy.engine.runner import Logs, Runner, returned
from autostrategy.engine.signature import checked_mode
from autostrategy.errors import ModelError, StrategyError
from autostrategy.semi_auto import state
from autostrategy.semi_auto.dataloader import ShardDataloader, fields_of, flat
from autostrategy.semi_auto.placements import annotation_of, mark_data
from autostrategy.strategy import Strategy


class DistModel:
    """A layer, compiled for the mesh. Every rank makes the same calls, and each call takes the batch of one update."""

    def __init__(
        self,
        layer: Any,
        loader: Any,
        loss: Any = None,
        optimizer: Any = None,
        strategy: Any = None,
        metrics: Any = None,
        input_spec: Any = None,
    ) -> None:
        _check_arguments(layer, loader, input_spec)
        sharded = loader if isinstance(loader, ShardDataloader) else None
        mark_data(layer.parameters(), "loader", sharded.specs if sharded is not None else [])
        mark_data(layer.parameters(), "batch", [])
        strategy = _for_loader(strategy, sharded)
        self._session = session = session_for(layer, loss, optimizer, metrics, strategy, (), None)
        self._runner = Runner(session, Metrics(metrics))
        self._programs = Programs(self._runner)
        self._layer, self._loader, self._input_spec, self._has_loss = layer, loader, input_spec, loss is not None
        self._has_run = False
        self.outs: Logs = {}  # the last call's logs, with the metrics and the fetches
        state.register(session)
        if sharded is not None:
            sharded.has_model = True
        eager_loops.forget_data()
        merge = session.strategy.gradient_merge
        if merge.enable and merge.k_steps > 1:
            session.note(
                f"{session.strategy.where('gradient_merge.k_steps')}: each call of a DistModel is one update, whose "
                f"batch is divided into {merge.k_steps} micro-batches; where Paddle's updates once in "
                f"{merge.k_steps} calls, pass their samples in one"
            )
        self._mode = "eval" if self._has_loss else "predict"
        if optimizer is not None:
            self.train()

    def train(self) -> None:
        """From now on a call makes an update, and returns the loss."""
        if self._session.optimizer is None:
            raise ModelError("training needs an optimizer; pass one to dist.to_static")
        assert isinstance(self._session.model, LayerModel)
        self._session.model.start_training()
        self._mode = "train"

    def eval(self) -> None:
        """From now on a call returns the loss."""
        if not self._has_loss and self._session.optimizer is None:
            raise ModelError("evaluation needs a loss; pass one to dist.to_static")
        self._mode = "eval"

    def predict(self) -> None:
        """From now on a call takes the inputs alone, and returns the outputs under "out0", "out1" and so on."""
        self._mode = "predict"

    def __call__(self, *args: Any) -> Any:
        """Takes the inputs and then the labels, as tensors or lists of them, or one dict."""
        batch = self._batch(args, self._mode)
        if not self._has_run and isinstance(self._loader, ShardDataloader) and not script.is_watched():
            self._loader.check_shares(self._session.axes.mesh)
        self.outs = self._runner.run(self._mode, batch)
        self._has_run = True
        if self._mode == "predict":
            return self.outs["outputs"]
        loss = self.outs.get("loss")
        return None if loss is None else returned(self._session, np.asarray(loss, _loss_type(loss)))

    def _batch(self, args: Any, mode: str) -> Batch:
        if not args:
            raise ModelError("a DistModel was called without a batch; pass the inputs, and then the labels")
        if len(args) == 1 and isinstance(args[0], Mapping):
            return self._runner.batch(args[0])
        fields = list(args[0]) if len(args) == 1 and type(args[0]) in (list, tuple) else list(args)
        leaves = flat(fields)
        if not self._has_run and (specs := [spec for spec in map(annotation_of, leaves) if spec]):
            mark_data(self._layer.parameters(), "batch", [spec._replace(names=spec.names[:1]) for spec in specs])
        inputs = len(leaves) - (0 if mode == "predict" else self._count_labels(fields))
        if inputs < 1:
            raise ModelError(f"in {mode} mode a DistModel takes the inputs and then the labels; pass both")
        return self._runner.batch(leaves[:inputs], leaves[inputs:] or None)

    def _count_labels(self, fields: list[Any]) -> int:
        if not self._has_loss:
            return 0
        if self._input_spec is not None:
            return len(self._input_spec[1])
        if isinstance(self._loader, ShardDataloader) and self._loader.labels is not None:
            return self._loader.labels
        return len(flat(fields[-1]))

    def _example(self, mode: str) -> Batch:
        """Of the last call's shapes, or else of `input_spec`, or else the loader's first batch."""
        if self._has_run and (mode == "predict" or "loss" in self.outs):
            return self._runner.signature.blank(mode)
        if self._input_spec is not None:
            fields = list(self._input_spec)
        elif self._loader is not None:
            is_ours = isinstance(self._loader, ShardDataloader)
            fields = fields_of(self._loader.first() if is_ours else next(iter(self._loader)))
        else:
            raise ModelError("the shapes of a batch are not known yet; give dist.to_static a loader or an input_spec")
        batch = self._batch([fields], "eval")
        return batch.without_labels() if mode == "predict" else batch

    def dry_run(
        self,
        *args: Any,
        world_size: int | None = None,
        rank: int | None = None,
        device: str | None = None,
        diff: bool = False,
        pir: bool = False,
    ) -> str:
        """The rewritten program of the current mode and its estimates, for a call's arguments or the loader's batch."""
        batch = self._batch(args, self._mode) if args else self._example(self._mode)
        return dry_run_text.text(DryRun(self._session, batch, world_size, rank, device, self._mode), diff, pir)

    def _shaped(self, mode: str | None) -> str:
        mode = checked_mode(mode or self._mode)
        self._runner.signature.record(mode, self._example(mode))
        return mode

    def dist_main_program(self, mode: str | None = None) -> Any:
        """Paddle's ops in this rank's forward and backward pass. Every rank must ask."""
        return self._programs.distributed(self._shaped(mode))

    def serial_main_program(self, mode: str | None = None) -> Any:
        """The one-device forward program."""
        return self._programs.serial(self._shaped(mode))

    def dist_startup_program(self, mode: str | None = None) -> Any:
        """Empty, as the weights are placed with the first batch."""
        checked_mode(mode or self._mode)
        return paddle.static.Program()

    serial_startup_program = dist_startup_program

    @property
    def strategy(self) -> Strategy:
        """A copy of the strategy, with what the annotations have added to it."""
        return Strategy(self._session.strategy)

    def state_dict(self, mode: str = "all", split_fusion: bool = True) -> dict[str, Any]:
        """Whole copies on the host of the weights ("param"), the rest of the training state ("opt"), or "all"."""
        if mode not in ("all", "param", "opt"):
            raise ModelError(f"state_dict's mode is {mode!r}; choose one of all, param, opt")
        if not split_fusion:
            self._session.note("state_dict: split_fusion has no effect: no fusion joins the model's weights")
        return state.gathered(self._session, mode)

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from the entries that are given, which may come from any layout."""
        state.scatter(self._session, state_dict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an engine's checkpoint, for which nothing is gathered."""
        save(self._session, as_path(path), {})

    def load(self, path: str | os.PathLike[str], strict: bool = True, load_optimizer: bool = True) -> None:
        """Go on from an engine's checkpoint, one tensor at a time."""
        load(self._session, opened(self._session, as_path(path)), strict, load_optimizer)


def to_static(
    layer: Any,
    loader: Any = None,
    loss: Any = None,
    optimizer: Any = None,
    strategy: Any = None,
    input_spec: Any = None,
) -> DistModel:
    """Compile `layer` for the mesh of its annotations, or of the strategy. It is traced with the first batch."""
    return DistModel(layer, loader, loss, optimizer, strategy, input_spec=input_spec)


def _loss_type(loss: float) -> str:
    """A loss that was computed in float64 keeps its digits."""
    return "float32" if float(np.float32(loss)) == loss or not np.isfinite(loss) else "float64"


def _check_arguments(layer: Any, loader: Any, input_spec: Any) -> None:
    refuse_sharded(layer, "the layer")
    refuse_sharded(loader, "the loader")
    if not isinstance(layer, paddle.nn.Layer):
        raise ModelError(f"dist.to_static was given a {type(layer).__name__}; pass a paddle.nn.Layer")
    if not isinstance(loader, ShardDataloader | paddle.io.DataLoader | None):
        raise ModelError(
            f"the loader is a {type(loader).__name__}; pass a paddle.io.DataLoader, the result of "
            "dist.shard_dataloader, or None"
        )
    sides = input_spec if isinstance(input_spec, list | tuple) and len(input_spec) == 2 else [None]
    if input_spec is not None and not all(
        isinstance(side, list | tuple) and all(isinstance(each, paddle.static.InputSpec) for each in side)
        for side in sides
    ):
        raise ModelError("input_spec must be two lists of InputSpec objects; pass the inputs' and then the labels'")


def _for_loader(given: Any, loader: ShardDataloader | None) -> Any:
    if loader is None or not loader.is_split:
        return given
    strategy = Strategy(given)
    if strategy.assigned().get("split_data"):
        raise StrategyError(
            f"{strategy.where('split_data')}: is true, but the loader gives each rank its own share; remove the field"
        )
    strategy.split_data = False
    return strategy
