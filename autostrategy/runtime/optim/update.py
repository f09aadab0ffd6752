"""From reduced gradients to new weights: unscale, check, clip and apply."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import paddle

from autostrategy.backend import tensors
from autostrategy.backend.readback import Readback
from autostrategy.backend.state.optimizers import Optimizer
from autostrategy.backend.tensors import Tensor
from autostrategy.graph import LossScaling
from autostrategy.graph.mesh import WORLD
from autostrategy.graph.storage import EMA
from autostrategy.runtime.optim import arithmetic, averages, opaque
from autostrategy.runtime.optim.arithmetic import Arithmetic, Powers
from autostrategy.runtime.optim.sparse import SparseRows, update_elements
from autostrategy.runtime.state.buckets import BucketState
from autostrategy.runtime.state.sources import Counters
from autostrategy.runtime.state.tiles import iter_tiles
from autostrategy.runtime.state.training_state import State
from autostrategy.utils.terminal import show_name

Terms = list[tuple[str, Any]]  # of sums by weight: numbers, or tensors


class Update:
    """One update's passage through the optimizer. Every rank takes the same decisions."""

    def __init__(self, state: State, optimizer: Optimizer, note: Callable[[str], None]) -> None:
        self._state, self._optimizer, self._note = state, optimizer, note
        self._hyperparams, self._counters = optimizer.hyperparams, state.counters
        self._names = [name for name, bucket in state.bucket_of.items() if bucket.trainable]
        self._buckets = [bucket_state for bucket_state in state.buckets.values() if bucket_state.bucket.trainable]
        self._scaling = state.layout.storage.scaling
        if self._scaling and (self._counters.loss_scale is None or not self._scaling.dynamic):
            self._counters.loss_scale = self._scaling.initial
        self.loss_scale = (self._scaling and self._counters.loss_scale) or 1.0
        self.correction = 1.0  # of gradients that backward has computed before the loss's divisor was known
        self._rates: list[float] = []
        self._scales: dict[str, float] = {}
        self._trust: dict[str, float] = {}
        self.sparse = SparseRows(state, self._hyperparams)
        self.skipped = False
        self.idle: frozenset[str] = frozenset()  # weights that have never had a gradient, and get none now
        self.grad_norm: float | None = None  # of the gradients that are clipped by it
        self.total_norm = 0.0
        for bucket_state in self._buckets:
            bucket_state.begin_update()
        averages.begin(state)

    @property
    def unscale(self) -> float:
        """What makes the gradients in the buckets the true ones."""
        return self.correction / self.loss_scale

    def complete(self) -> list[BucketState]:
        """The buckets that are trained, once this rank's range of their gradients is valid."""
        for bucket_state in self._buckets:
            bucket_state.wait()
            bucket_state.complete()
        return self._buckets

    def run_hooks(self, name: str) -> None:
        """On every rank, a weight's hooks get what they would on one device: its whole gradient, unscaled."""
        state, bucket_state = self._state, self._state.bucket_state_of(name)
        for each in self._buckets:
            each.wait()
        if bucket_state:
            bucket_state.complete()
        grad = arithmetic.wide(state.whole(name, "grad")) / self.loss_scale
        if self.loss_scale != 1 and not np.isfinite(tensors.to_numpy(grad)).all():
            return  # a hook that clips would hide the overflow
        grad = state.model.weights[name].hooked(grad) * self.loss_scale
        if bucket_state:
            bucket_state.fill("grad", name, state.part(name, tensors.cast(grad, bucket_state.specs["grad"].dtype)))

    def measure(self, kernels: Arithmetic) -> None:
        """Take the norm of every gradient, which decides on clipping and on whether to update at all."""
        self._note_idle_lazy_mode()
        self._state.assign = kernels.assign
        self._hyperparams = self._optimizer.hyperparams
        self._rates = [member.learning_rate() for member in self._optimizer.members]
        self.complete()
        norms = self._norms(kernels, self._norm_kind)
        if self._scaling is None and not np.isfinite(norms).all():
            norms = self._norms(kernels, None)  # to name the weight
        broken = [name for name, norm in zip(self._names, norms) if not math.isfinite(norm)]
        if broken and self._scaling is None:
            raise FloatingPointError(
                f"update {self._counters.updates + 1}: the gradient of {show_name(broken[-1])} is not finite, and "
                "no weight was changed; look for NaN or inf in the batch, or lower the learning rate"
            )
        self.skipped, self._state.half_updated = bool(broken), True
        if self._scaling:
            if self.skipped and not self._scaling.dynamic:
                self._note("an update had a gradient that is not finite; such updates are skipped")
            _rescale(self._counters, self._scaling, self.skipped)
        self.total_norm = float(np.linalg.norm(norms))
        self._clip(dict(zip(self._names, norms.tolist())))

    def _note_idle_lazy_mode(self) -> None:
        lazy = [name for name in self._names if self._hyperparams[name].lazy]
        if lazy and self.sparse.rows.keys().isdisjoint(lazy):
            self._note(
                "lazy_mode has no effect: it applies to the table of an Embedding(sparse=True) that has no other use "
                "and no regularizer, under Adam, a subclass of it, or AdamW"
            )

    def _norms(self, kernels: Arithmetic, kind: Callable[[str], Any] | None) -> np.ndarray:
        """By weight. Of neighbours of one `kind`, the first stands for all."""
        squares: Terms = []
        for bucket_state in self._buckets:
            runs = bucket_state.bucket.runs(*self._state.share_of(bucket_state), kind)
            if parts := [part for part in runs if self._state.has_first_copy(part[0].name)]:
                sums = kernels.sums_of_squares([bucket_state.slot("grad").read(low, high) for _, low, high in parts])
                squares += zip((member.name for member, _, _ in parts), sums)
        self._state.check_swaps("the update was dropped, and no weight was changed")
        return np.sqrt(self._summed([squares], "the gradient norm")[0]) * abs(self.unscale)

    def _norm_kind(self, name: str) -> Any:
        clip = self._hyperparams[name].clip
        return name if clip and clip.kind == "norm" else (clip, self._state.has_first_copy(name))

    def _summed(self, rows: list[Terms], what: str) -> np.ndarray:
        """For each row and weight, over all ranks."""
        index = {name: place for place, name in enumerate(self._names)}
        places = [row * len(index) + index[name] for row, terms in enumerate(rows) for name, _ in terms]
        terms, size = [term for each in rows for _, term in each], len(rows) * len(index)
        if terms and not isinstance(terms[0], float):
            zeros, at = tensors.full([size], 0, "float64"), tensors.from_numpy(np.array(places, "int64"))
            sums = paddle.index_add(zeros, at, 0, paddle.stack(terms))
        else:
            sums = tensors.from_numpy(np.bincount(np.array(places, "int64"), terms, size).astype("float64"))
        self._state.axes.group(WORLD).all_reduce(sums, what)
        return Readback(sums).array().reshape(len(rows), len(index))

    def _clip(self, norms: dict[str, float]) -> None:
        groups: dict[int, float] = defaultdict(float)
        for name, norm in norms.items():
            if (clip := self._hyperparams[name].clip) and clip.kind == "global_norm":
                groups[clip.group] += norm * norm
        self.grad_norm = math.sqrt(sum(groups.values())) if groups else None
        for name, norm in norms.items():
            self._scales[name] = self.unscale
            if (clip := self._hyperparams[name].clip) and clip.kind != "value":
                norm = math.sqrt(groups[clip.group]) if clip.kind == "global_norm" else norm
                self._scales[name] *= clip.limit / norm if norm > clip.limit else 1.0

    def _powers(self, name: str) -> Powers:
        first, second = self._hyperparams[name].first_powers
        return self._counters.powers.get(name) or (float(np.float32(first)), float(np.float32(second)))

    def _step_kind(self, name: str) -> Any:
        hyper = self._hyperparams[name]
        is_apart = hyper.kind == "lamb" or name in self.idle or name in self.sparse.rows
        return name if is_apart else (hyper, self._scales[name], self._powers(name))

    def _parts(
        self, bucket_state: BucketState, weights_too: bool
    ) -> Iterator[tuple[str, Tensor, Tensor, dict[str, Tensor]]]:
        """Parts of this rank's range: the weight's name, its values, its gradient and its moments."""
        moments = [slot for slot in bucket_state.bucket.moments if slot != EMA]
        changed = (*moments, "param", "master") if weights_too else moments
        wanted = [slot for slot in bucket_state.specs if slot != EMA]
        for name, parts in iter_tiles(bucket_state, changed, self._step_kind, wanted):
            if name in self.idle:
                continue
            param = arithmetic.wide(parts[bucket_state.exact])
            yield name, param, parts["grad"], {moment: parts[moment] for moment in moments}
            if weights_too and not self._state.shares_masters(bucket_state):
                self._state.assign(parts["param"], param)

    def lamb_trust(self, kernels: Arithmetic) -> None:
        """Advance Lamb's moments, and compare the norms of each whole weight and of its step."""
        if self.skipped:
            return
        weights: Terms = []
        steps: Terms = []
        for bucket_state in (each for each in self._buckets if each.bucket.optimizer == "lamb"):
            for name, param, grad, moments in self._parts(bucket_state, weights_too=False):
                hyper = self._hyperparams[name]
                arithmetic.lamb_moments(hyper, arithmetic.regularized(hyper, param, grad, self._scales[name]), moments)
                if self._state.has_first_copy(name) and self._state.axes.index(bucket_state.bucket.replica_axis) == 0:
                    direction = arithmetic.lamb_direction(hyper, param, moments, self._powers(name))
                    sums = kernels.sums_of_squares([param, direction])
                    weights.append((name, sums[0]))
                    steps.append((name, sums[1]))
        for name, weight, step in zip(self._names, *self._summed([weights, steps], "Lamb's trust ratios")):
            hyper = self._hyperparams[name]
            if (hyper.decay > 0 or hyper.always_adapt) and weight > 0 and step > 0:
                self._trust[name] = math.sqrt(weight / step)

    def apply(self, bucket_state: BucketState, kernels: Arithmetic) -> None:
        if self.skipped:
            return
        reached = {member.name: start - member.offset for member, start, _ in bucket_state.owned()}
        for name, param, grad, moments in self._parts(bucket_state, weights_too=True):
            hyper = self._hyperparams[name]
            rate = self._rates[hyper.member] * hyper.rate * self._trust.get(name, 1.0)
            step = (hyper, param, grad, moments, self._scales[name], rate, self._powers(name))
            if name in self.sparse.rows:
                start, reached[name] = reached[name], reached[name] + param.shape[0]
                elements = self.sparse.elements(name, bucket_state.members[name].shape[1], start, reached[name])
                update_elements(kernels, elements, *step)
            else:
                kernels.update(*step)

    def apply_opaque(self) -> None:
        """Hand whole weights to the user's own optimizer."""
        if self.skipped:
            return
        names = (name for name in self._names if self._hyperparams[name].kind == "other" and name not in self.idle)
        grads = {
            name: partial(arithmetic.clipped, self._hyperparams[name], scale=self._scales[name])
            for name in filter(self._state.steps, names)
        }
        opaque.step(self._state, self._optimizer, grads, self.sparse.rows)

    def finish(self) -> None:
        self._counters.updates += 1
        names = [] if self.skipped else [name for name in self._names if name not in self.idle]
        if not (stepped := self._counters.stepped).issuperset(names):
            self._counters.stepped = stepped.union(names)
        for name in names:
            hyper = self._hyperparams[name]
            if "moment2" in hyper.moments:
                self._counters.powers[name] = arithmetic.advanced(*self._powers(name), hyper.beta1, hyper.beta2)
        self._state.half_updated = False


def _rescale(counters: Counters, scaling: LossScaling, overflowed: bool) -> None:
    if not scaling.dynamic or counters.loss_scale is None:
        return
    counters.good_updates = 0 if overflowed else counters.good_updates + 1
    counters.bad_updates = counters.bad_updates + 1 if overflowed else 0
    if counters.bad_updates >= scaling.shrink_after:
        counters.loss_scale, counters.bad_updates = max(counters.loss_scale * scaling.shrink, 1.0), 0
    if counters.good_updates >= scaling.grow_after:
        grown = counters.loss_scale * scaling.growth
        counters.loss_scale = grown if grown <= float(np.finfo(np.float32).max) else counters.loss_scale
        counters.good_updates = 0
