"""The same few updates, from the same weights, under a strategy or with plain Paddle."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from autostrategy.backend import tensors
from autostrategy.backend.capture.assumptions import Assumptions
from autostrategy.backend.capture.tracer import LayerModel
from autostrategy.backend.reference.trainer import Arrays, Part, ReferenceTrainer, fixed_rows, fresh, is_eager
from autostrategy.backend.state import snapshots
from autostrategy.backend.state.optimizers import Optimizer, ParamHyperparams
from autostrategy.backend.state.weights import Weight
from autostrategy.comm import World
from autostrategy.compiler.micro_batches import BatchSplit, even
from autostrategy.compiler.settings import mesh_for
from autostrategy.engine.batch import Batch
from autostrategy.engine.data.samples import gathered_columns
from autostrategy.engine.session import Session
from autostrategy.errors import ModelError
from autostrategy.verify.features import Setup

UPDATES = 3
PROBES = 2  # the second shows what the first left behind
_OVERFLOWS = 40  # a dynamic loss scale may need many updates to come down

Groups = tuple[tuple[int, ...], ...]  # rows of the batch: each group is averaged, and the groups are summed


class Key(NamedTuple):
    kind: str  # "loss", "gradient" or "change"
    name: str
    update: int

    def __str__(self) -> str:
        if self.kind == "change":
            return f"{self.name} after update {self.update}"
        return f"the {self.kind}{self.name and ' of ' + self.name} in update {self.update}"


Outcome = dict[Key, np.ndarray]  # in the order in which they are computed


class _Probe(Optimizer):
    """Moves no weight. Without momentum, the velocity is the gradient as the optimizer receives it, unclipped."""

    def _read_hyperparams(self) -> Iterator[tuple[Weight, ParamHyperparams]]:
        return ((weight, ParamHyperparams("momentum")) for weight, _ in super()._read_hyperparams())

    def learning_rate(self) -> float:
        return 0.0


@dataclass
class Runs:
    """`probing` runs give gradients; the others train with the user's optimizer and give each weight's change."""

    given: Session
    batch: Batch
    start: Arrays

    @classmethod
    def of_first_rank(cls, given: Session, batch: Batch) -> "Runs":
        """Every rank takes rank 0's weights and batch, so a script needs no seed."""
        if given.optimizer and isinstance(given.optimizer.user, list):
            raise ModelError("verify takes one optimizer, and the script passes a list; verify with each in turn")
        group = given.axes.group("world")
        arrays = gathered_columns(group, batch.arrays if group.rank == 0 else (), "the batch to verify with")[0]
        wholes = ((name, given.source.whole(name)) for name in list(given.model.weights))
        start = {name: tensors.to_numpy(whole).copy() for name, whole in wholes if whole is not None}
        return cls(given, batch.holding(arrays), start)

    @property
    def _optimizer(self) -> Optimizer:
        assert self.given.optimizer is not None
        return self.given.optimizer

    @cached_property
    def _python(self) -> tuple[Assumptions | None, dict[str, Any]]:
        """The model's Python state, and rank 0's generators but for Paddle's, as they are before the first run."""
        generators = self.given.axes.group("world").exchange(snapshots.generators(), "the random numbers")[0]
        del generators["paddle"]
        model, batch = self.given.model, self.batch
        is_layer = isinstance(model, LayerModel) and is_eager(model)
        return model.trace("train", batch.specs, batch.feeds).assumes if is_layer else None, generators

    def _restore(self, start: Arrays) -> None:
        assumes, generators = self._python
        snapshots.set_generators(snapshots.generators() | generators)
        if assumes:
            assumes.state.restore()
            self.given.model.follow_assignments()
        for name, array in start.items():
            self.given.model.weights[name].follow(tensors.from_numpy(array.copy()))

    def micro_batches(self, setup: Setup) -> list[tuple[tuple[int, int], range]]:
        """The group and the rows of every micro-batch, on all ranks."""
        mesh = mesh_for(setup.strategy, 1 if setup.alone else self.given.axes.world.size)
        batch_split = BatchSplit.of(setup.strategy, setup.strategy.pipeline.enable or mesh.pp > 1)
        found, first = [], 0
        for micro_batch in (
            p for row in batch_split.micro_batches(even(self.batch.samples, mesh.dp)) for p in row if p.real
        ):
            found.append((micro_batch.group, range(first, first + micro_batch.size)))
            first += micro_batch.size
        return found

    def summed(self, setup: Setup) -> Groups:
        groups: dict[tuple[int, int], list[int]] = {}
        for group, rows in self.micro_batches(setup):
            groups.setdefault(group, []).extend(rows)
        return tuple(map(tuple, groups.values()))

    def in_order(self, groups: Groups) -> "Runs":
        """With the batch sorted so that as many merge steps on one device take these groups."""
        groups = tuple(sorted(groups, key=len, reverse=True))
        if list(map(len, groups)) != even(self.batch.samples, len(groups)):
            raise ModelError("one device cannot sum over the same uneven parts; use a batch size that the parts divide")
        return replace(self, batch=self.batch.take(sum(groups, ())))

    def under(self, setup: Setup, probing: bool, start: Arrays) -> Outcome:
        self._restore(start)
        model, user = self.given.model, fresh(self._optimizer.user)
        session = Session(model, user, setup.strategy, setup.passes, World(0, 1) if setup.alone else None)
        session.note = self.given.note  # type: ignore[method-assign]
        optimizer = session.optimizer = (_Probe if probing else Optimizer)(user, model.weights)
        batch, outcome = self._share(session), {}
        for update in range(1, 1 + (PROBES if probing else UPDATES)):
            loss = _update(session, batch)
            outcome[Key("loss", "", update)] = np.array(loss)
            optimizer.tick(loss)
            for name in self._trained() if probing else ():
                has_one = "velocity" in session.source.moments(name)
                grad = tensors.to_numpy(session.source.whole(name, "velocity")) if has_one else 0 * start[name]
                outcome[Key("gradient", name, update)] = grad.copy()
            if not probing:
                outcome |= _changes(session.whole, start, update)
        if session.placed:
            session.placed.offload_store.close()
        return outcome

    def _share(self, session: Session) -> Batch:
        if session.strategy.split_data:
            return self.batch
        shares, rank = even(self.batch.samples, session.axes.mesh.dp), session.axes.data_rank
        if 0 in shares:
            raise ModelError(f"split_data is false, so each of {len(shares)} ranks needs a sample; use a larger batch")
        return self.batch.take(range(sum(shares[:rank]), sum(shares[: rank + 1])))

    def _trained(self) -> list[str]:
        """Last layer first, as backward goes: the first gradient that differs is then the nearest to a fault."""
        return [name for name in reversed(self.start) if name in self._optimizer.hyperparams]

    def plain(self, groups: Groups, probing: bool, start: Arrays) -> Outcome:
        self._restore(start)
        model, user = self.given.model, fresh(self._optimizer.user)
        schedule = Optimizer(user, model.weights)
        plain, parts = ReferenceTrainer.of(model, user, self.batch.specs), self._parts(groups)
        outcome = {}
        if probing:
            for update in range(1, 1 + PROBES):
                loss, grads = plain.gradients(parts)
                outcome[Key("loss", "", update)] = np.array(loss)
                outcome |= {Key("gradient", n, update): grads.get(n, 0 * start[n]) for n in self._trained()}
            return outcome
        for update in range(1, 1 + UPDATES):
            loss = plain.update(parts)
            outcome[Key("loss", "", update)] = np.array(loss)
            outcome |= _changes(plain.weight, start, update)
            schedule.tick(loss)
        return outcome

    @property
    def declared_rows(self) -> int | None:
        """The size of a static program's micro-batch, where the whole batch does not fit it."""
        size = fixed_rows(self.given.model, self.batch.specs)
        return None if size == self.batch.samples else size

    def _parts(self, groups: Groups) -> list[Part]:
        parts = []
        for rows in groups:
            size = self.declared_rows or len(rows)
            batches = (self.batch.take(rows[at : at + size]) for at in range(0, len(rows), size))
            parts += [Part(batch.specs, batch.feeds, size / len(rows)) for batch in batches]
        return parts


def _changes(read: Callable[[str], np.ndarray], start: Arrays, update: int) -> Outcome:
    """After the last update, and after the first, when rounding has had no time to grow."""
    return {
        Key("change", name, update): np.subtract(
            read(name).reshape(before.shape), before, dtype=np.result_type(before, np.float32)
        )
        for name, before in start.items()
        if update in (1, UPDATES)
    }


def _update(session: Session, batch: Batch) -> float:
    for _ in range(_OVERFLOWS):
        loss = session.run("train", batch)["loss"]
        if not session.skipped:
            return float(loss.item())
    raise FloatingPointError(f"{_OVERFLOWS} updates in a row overflowed; lower amp.init_loss_scaling")
