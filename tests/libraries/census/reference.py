"""Training in plain eager Paddle, and deciding whether another result differs from it by more than rounding."""

import time
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from census.case import UPDATES, eager_loss, seed

LOSS, CHANGE = 2e-5, 1e-3  # of each loss and of each weight's change, as `autostrategy verify` allows
ROUNDING = 2.0**-24
ZERO = 1e-4  # of the typical change. A weight whose gradient is nothing but rounding moves by less.
TIPPING = 2.0**-20  # a nudge of the weights that tips any ReLU or maximum that rounding could tip
MARGIN, MOST = 4, 20  # times what that nudge changes is allowed too, but at most so many times the tolerance


@dataclass
class Outcome:
    losses: list
    start: dict
    end: dict
    seconds: float = 0.0  # of the fastest update

    def change(self, key):
        return _wide(self.end[key]) - _wide(self.start[key])


def _wide(array):
    return array.astype("complex128" if array.dtype.kind == "c" else "float64")


def _norm(array):
    return float(np.linalg.norm(np.ravel(array)))


def weights_of(layer):
    return {key: np.array(value.numpy()) for key, value in layer.state_dict().items()}


def _nudge(layer, size):
    rng = np.random.default_rng(0)
    for param in layer.parameters():
        if not param.stop_gradient:
            array = param.numpy()
            param.set_value(array + array * size * rng.standard_normal(array.shape, "float32"))


def train_eagerly(model, frozen=False, nudge=0.0):
    layer, optimizer, compute_loss = model.build(frozen)
    if nudge:
        _nudge(layer, nudge)
    start, losses, seconds = weights_of(layer), [], []
    seed()
    for batch in model.batches():
        began = time.perf_counter()
        loss = eager_loss(layer, compute_loss, batch)
        loss.backward()
        losses.append(loss.item())
        optimizer.step()
        optimizer.clear_grad()
        seconds.append(time.perf_counter() - began)
    return Outcome(losses, start, weights_of(layer), min(seconds))


class Reference:
    def __init__(self, model, frozen=False):
        self._train = partial(train_eagerly, model, frozen)
        self.expected = expected = self._train()
        changes = {key: expected.change(key) for key in expected.end}
        assert np.isfinite(expected.losses).all(), f"eager Paddle's losses are {expected.losses}"
        moved = {key: _norm(change) / change.size**0.5 for key, change in changes.items() if change.any()}
        assert moved, "eager Paddle learnt nothing"
        typical = float(np.median(list(moved.values())))
        self._allowed = {f"loss {n}": LOSS * abs(loss) for n, loss in enumerate(expected.losses, 1)}
        for key, change in changes.items():
            # Each update rounds the weight itself.
            rounding = UPDATES * ROUNDING * _norm(_wide(expected.start[key]))
            self._allowed[key] = CHANGE * _norm(change) + rounding + ZERO * typical * change.size**0.5
        # Or a run that left most weights as they were would pass.
        visible = sum(_norm(changes[key]) > 10 * self._allowed[key] for key in moved) / len(moved)
        assert visible > 0.6, f"only {visible:.0%} of the changes exceed rounding; raise the learning rate"

    def __getstate__(self):
        """With everything computed, so that the process that loads it needs no eager run."""
        return {"expected": self.expected, "_allowed": self._allowed, "_spread": self._spread}

    def _errors(self, found):
        """As multiples of what is allowed."""
        expected = self.expected
        assert list(found.end) == list(expected.end), (
            f"state_dict() has other keys: {found.end.keys() ^ expected.end.keys() or 'their order differs'}"
        )
        errors = {
            f"loss {n}": abs(a - b) for n, (a, b) in enumerate(zip(found.losses, expected.losses, strict=True), 1)
        }
        for key, array in expected.end.items():
            assert found.end[key].shape == array.shape, f"{key} has the shape {found.end[key].shape}, not {array.shape}"
            errors[key] = _norm(found.change(key) - expected.change(key))
        return {key: error and np.nan_to_num(error / self._allowed[key], nan=np.inf) for key, error in errors.items()}

    @cached_property
    def _spread(self):
        runs = [self._errors(self._train(nudge)) for nudge in (TIPPING, -TIPPING)]
        return {key: max(run[key] for run in runs) for key in runs[0]}

    def check(self, found, strict=False):
        """Returns the largest error, as a multiple of the tolerance. Unless `strict`, a tipped ReLU may exceed 1."""
        errors = self._errors(found)
        wrong = [key for key, error in errors.items() if error > 1]
        if not strict:
            wrong = [key for key in wrong if errors[key] > min(1 + MARGIN * self._spread[key], MOST)]
        if wrong:
            key = wrong[0] if wrong[0].startswith("loss ") else max(wrong, key=errors.get)
            raise AssertionError(
                f"{key} is off by {errors[key]:.3g} times the tolerance, and {len(wrong)} of {len(errors)} values "
                f"differ\nthe losses are {found.losses}, and should be {self.expected.losses}"
            )
        return float(max(errors.values()))
