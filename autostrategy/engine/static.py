"""The entrance for static-graph scripts."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from autostrategy.backend import tensors
from autostrategy.backend.capture.programs import ProgramModel
from autostrategy.backend.state.optimizers import parameters_of
from autostrategy.checkpoint.load import load, opened
from autostrategy.checkpoint.paths import as_path
from autostrategy.checkpoint.save import save
from autostrategy.compiler.pass_manager import Pass
from autostrategy.engine import dry_run_text, offload, script
from autostrategy.engine.batch import Batch, as_array
from autostrategy.engine.dry_run import DryRun
from autostrategy.engine.export import export
from autostrategy.engine.runner import returned, run_batch
from autostrategy.engine.session import Session
from autostrategy.engine.signature import Signature
from autostrategy.errors import ModelError
from autostrategy.runtime.profiler.events import Profiler
from autostrategy.strategy import Strategy


def parallelize(loss: Any, optimizer: Any, strategy: Any = None, *, passes: Sequence[Pass] = ()) -> "Trainer":
    """Takes the place of `optimizer.minimize(loss)`, and the trainer's `run` that of `Executor.run`."""
    return Trainer(program_session(loss, optimizer, strategy, passes))


class Trainer:
    """Trains a static program. Apart from `run` and `dry_run`, its members are as `Engine` describes them."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def run(self, feed: Mapping[str, Any], fetch_list: Any = None) -> list[Any]:
        """One update from one global batch. Returns the fetched values for the whole batch."""
        return run_program(self._session, feed, fetch_list)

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
        return dry_run_text.text(
            DryRun(self._session, _batch(self._session, feed), world_size, rank, device), diff, pir
        )

    @property
    def strategy(self) -> Strategy:
        return Strategy(self._session.strategy)

    @property
    def grad_norm(self) -> float | None:
        return self._session.grad_norm

    @property
    def updates(self) -> int:
        return self._session.updates

    @property
    def profiler(self) -> Profiler:
        return self._session.profiler

    def state_dict(self) -> dict[str, np.ndarray]:
        return self._session.state_dict()

    def save(self, path: str | os.PathLike[str], training: bool = True) -> None:
        if training:
            save(self._session, as_path(path), {})
        else:
            export(self._session, as_path(path), Signature("train"))

    def load(self, path: str | os.PathLike[str], strict: bool = True, load_optimizer: bool = True) -> None:
        load(self._session, opened(self._session, as_path(path)), strict, load_optimizer)

    def offload_states(
        self,
        include: str | Iterable[str] | None = None,
        device: str | None = None,
        pin_memory: bool = False,
        nvme_path: str | os.PathLike[str] | None = None,
    ) -> None:
        offload.offload_states(self._session, include, device, pin_memory, nvme_path)

    def reload_states(self) -> None:
        offload.reload_states(self._session)


def program_session(loss: Any, optimizer: Any, strategy: Any, passes: Sequence[Pass]) -> Session:
    if not isinstance(loss, paddle.pir.Value):
        raise ModelError(
            f"the loss is a {type(loss).__name__}, not a value of a static program; call paddle.enable_static() "
            "before building it, or train a Layer with auto.Engine"
        )
    if optimizer is None:
        raise ModelError("parallelize needs an optimizer; pass one from paddle.optimizer")
    parameters_of(optimizer)  # refuses what is not an optimizer
    return Session(ProgramModel(loss), optimizer, script.own_strategy(strategy), passes)


def run_program(session: Session, feed: Mapping[str, Any], fetch_list: Any) -> list[Any]:
    model = session.model
    assert isinstance(model, ProgramModel)
    wanted = [] if fetch_list is None else fetch_list if isinstance(fetch_list, list | tuple) else [fetch_list]
    values = [model.find(item) for item in wanted]
    weights = [model.weight_of(value) for value in values]
    names = model.fetch([value for value, weight in zip(values, weights) if weight is None])
    results = run_batch(session, "train", _batch(session, feed))
    fetched = (results[name] for name in names)
    # As with Executor.run, a parameter is read after the update.
    return [returned(session, next(fetched) if name is None else session.whole(name)) for name in weights]


def _batch(session: Session, feed: Mapping[str, Any]) -> Batch:
    assert isinstance(session.model, ProgramModel)
    declared = session.model.declared()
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
