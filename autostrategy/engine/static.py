"""The entrance for static-graph scripts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from autostrategy.backend import tensors
from autostrategy.backend.capture.programs import ProgramModel
from autostrategy.backend.state.optimizers import parameters_of
from autostrategy.compiler.pass_manager import Pass
from autostrategy.engine.base import EngineBase
from autostrategy.engine.batch import Batch, as_array
from autostrategy.engine.session import Session
from autostrategy.errors import ModelError


def parallelize(loss: Any, optimizer: Any, strategy: Any = None, *, passes: Sequence[Pass] = ()) -> "Trainer":
    """Takes the place of `optimizer.minimize(loss)`, and the trainer's `run` that of `Executor.run`."""
    if not isinstance(loss, paddle.pir.Value):
        raise ModelError(
            f"the loss is a {type(loss).__name__}, not a value of a static program; call paddle.enable_static() "
            "before building it, or train a Layer with auto.Engine"
        )
    if optimizer is None:
        raise ModelError("parallelize needs an optimizer; pass one from paddle.optimizer")
    parameters_of(optimizer)  # refuses what is not an optimizer
    return Trainer(ProgramModel(loss), optimizer, strategy, passes)


class Trainer(EngineBase):
    def __init__(self, model: ProgramModel, optimizer: Any, strategy: Any, passes: Sequence[Pass]) -> None:
        super().__init__(Session(model, optimizer, strategy, passes))
        self._model = model

    def run(self, feed: Mapping[str, Any], fetch_list: Any = None) -> list[Any]:
        """One update from one global batch. Returns the fetched values for the whole batch."""
        wanted = [] if fetch_list is None else fetch_list if isinstance(fetch_list, list | tuple) else [fetch_list]
        values = [self._model.find(item) for item in wanted]
        weights = [self._model.weight_of(value) for value in values]
        names = self._model.fetch([value for value, weight in zip(values, weights) if weight is None])
        results = self._session.run("train", self._batch(feed))
        fetched = (results[name] for name in names)
        # As with Executor.run, a parameter is read after the update.
        return [self._returned(next(fetched) if name is None else self._session.whole(name)) for name in weights]

    def dry_run(
        self,
        feed: Mapping[str, Any],
        world_size: int | None = None,
        rank: int | None = None,
        *,
        device: str | None = None,
        diff: bool = False,
        pir: bool = False,
    ) -> str:
        """The rewritten program and its estimates. Starts no process and allocates no weights."""
        return self._dry_run(self._batch(feed), world_size, rank, device, diff=diff, pir=pir)

    def _batch(self, feed: Mapping[str, Any]) -> Batch:
        declared = self._model.declared()
        if not isinstance(feed, Mapping):
            raise ModelError(f"feed is a {type(feed).__name__}; pass a dict with the keys {', '.join(declared)}")
        if missing := [name for name in declared if name not in feed]:
            raise ModelError(f"feed lacks {', '.join(map(repr, missing))}; it has {', '.join(map(repr, feed))}")
        arrays = {name: _conformed(name, as_array(feed[name], name), source) for name, source in declared.items()}
        # An array of a fixed size that is not the batch's is the same for all samples.
        lengths = {name: len(array) for name, array in arrays.items() if array.ndim}
        is_open = [name for name in lengths if declared[name].shape[:1] != [lengths[name]]]
        samples = lengths[is_open[0]] if is_open else next(iter(lengths.values()), 0)
        return Batch.named(arrays, {}, [name for name in lengths if name not in is_open and lengths[name] != samples])


def _conformed(name: str, array: np.ndarray, source: Any) -> np.ndarray:
    dtype = tensors.dtype_name(source.dtype)
    if array.dtype.name != dtype and array.dtype.kind != np.dtype(dtype).kind:
        raise ModelError(f"{name!r} is declared as {dtype}, but is fed {array.dtype.name}; convert it with astype")
    return array.astype(dtype, copy=False)
