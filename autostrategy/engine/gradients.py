"""An update in its parts: computing gradients, reading them, and applying them."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import xxhash

from autostrategy.backend import modes, tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.engine.batch import Batch
from autostrategy.engine.session import OpenBatch, Session
from autostrategy.errors import ModelError
from autostrategy.runtime.optim.arithmetic import wide
from autostrategy.runtime.optim.update import Update
from autostrategy.utils.terminal import show_name


class _Waiting(NamedTuple):
    batch: OpenBatch
    update: Update


def _waiting(session: Session, action: str) -> _Waiting:
    session.refuse_within_blocks(action)
    session.catch_up()
    if (batch := session.waiting) is None or batch.update is None:
        raise ModelError(f"there are no gradients to {action}; call backward(batch) first")
    if batch.state is not session.placed:
        raise _moved(session)
    return _Waiting(batch, batch.update)


def _moved(session: Session) -> ModelError:
    session.waiting = None
    return ModelError(
        "the weights were placed anew since backward(), as other ones are now trained or written, and its gradients "
        "were dropped; make such a change, or run such a batch, right after an update()"
    )


def backward(session: Session, batch: Batch) -> dict[str, np.ndarray]:
    """Adds to the gradients that are waiting. If it fails, they are as they were."""
    with modes.eager():
        earlier = _waiting(session, "add to") if session.waiting else None
        kept = _copies(earlier.update) if earlier else []
        try:
            session.waiting = None
            session.forward_backward(batch, "train")
            new = session.take_batch()
            with new.scope:
                new.interpreter.reduce()
                results = new.interpreter.outputs()
            new.state.check_swaps("the batch has no gradients")
        except BaseException:
            if earlier and earlier.batch.state is session.placed:
                for each, grads in zip(earlier.update.complete(), kept):
                    each.slot("grad").write(each.start, grads)
                session.waiting = earlier.batch
            raise
        assert new.update is not None
        if earlier and earlier.batch.state is not new.state:
            raise _moved(session)
        new.update.complete()
        if earlier:
            _add(new.update, earlier.update, kept)
        session.waiting = new
        return results


def _copies(update: Update) -> list[Tensor]:
    return [each.slot("grad").read(each.start, each.stop).clone() for each in update.complete()]


def _add(update: Update, earlier: Update, kept: list[Tensor]) -> None:
    for each, grads in zip(update.complete(), kept):
        slot = each.slot("grad")
        slot.write(
            each.start, wide(slot.read(each.start, each.stop)) + wide(grads) * (earlier.unscale / update.unscale)
        )
    update.idle &= earlier.idle
    for name, rows in earlier.sparse.rows.items():
        update.sparse.rows[name] = np.union1d(rows, update.sparse.rows.get(name, rows))


def _names(session: Session, waiting: _Waiting) -> dict[str, str]:
    """By their keys, the weights that have a gradient."""
    trained = {name for name, bucket in waiting.batch.state.bucket_of.items() if bucket.trainable} - waiting.update.idle
    return {key: name for key, name in session.model.keys.items() if name in trained}


def gradients(session: Session) -> dict[str, np.ndarray]:
    with modes.eager():
        batch, update = waiting = _waiting(session, "read")
        names = _names(session, waiting)
        wholes = ((name, batch.state.whole(name, "grad")) for name in dict.fromkeys(names.values()))
        arrays = {name: tensors.to_numpy(wide(whole) * update.unscale) for name, whole in wholes}
        return {key: arrays[name] for key, name in names.items()}


def _refuse_differences(session: Session, arrays: Mapping[str, np.ndarray]) -> None:
    own = {str(key): xxhash.xxh3_64_hexdigest(array.tobytes()) for key, array in arrays.items()}
    first, *others = session.axes.group("world").exchange(own, "the comparison of the gradients")
    for rank, other in enumerate(others, 1):
        for key, _ in sorted(first.items() ^ other.items()):
            raise ModelError(
                f"update: the gradient of {show_name(key)} differs between ranks 0 and {rank}; pass the same values "
                "on every rank, and seed any noise alike"
            )


def update(session: Session, given: Mapping[str, Any] | None) -> None:
    with modes.eager():
        waiting = _waiting(session, "apply")
        state, names = waiting.batch.state, _names(session, waiting)
        arrays = {key: np.asarray(grad) for key, grad in (given or {}).items()}
        _refuse_differences(session, arrays)
        for key, grad in arrays.items():
            if key not in names:
                raise ModelError(f"update: {show_name(str(key))} has no gradient; pass keys that gradients() gives")
            if (shape := grad.shape) != (wanted := session.model.weights[names[key]].shape):
                raise ModelError(f"update: {show_name(key)} has shape {list(wanted)}, and was given {list(shape)}")
        for key, grad in arrays.items():
            if held := state.bucket_state_of(names[key]):
                scaled = wide(tensors.from_numpy(grad)) / waiting.update.unscale
                held.fill("grad", names[key], state.part(names[key], scaled))
        session.compiler.follow_optimizer()
        session.waiting, scope = None, ExitStack()
        scope.enter_context(state.offload_store.deferring())
        session.finish(waiting.batch._replace(scope=scope))
