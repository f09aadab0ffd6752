"""Deciding whether a result differs from the reference by more than rounding."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from autostrategy.backend.reference.trainer import Arrays
from autostrategy.errors import ModelError
from autostrategy.verify.runs import Key, Outcome

_TOLERANCE = {"loss": 2e-5, "gradient": 1e-4, "change": 1e-3}  # of the reference's norm, tensor by tensor
_ROUNDING = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}
_ROUNDINGS = 6  # by which layouts may differ, as they round their partial sums apart
_NUDGE = 2.0**-18  # of each weight: enough to tip any ReLU or maximum that rounding could tip
_MARGIN = 4
_ZERO = 1e-6  # of the model's typical gradient


def _norm(array: np.ndarray) -> float:
    return math.sqrt(np.square(array, dtype="float64").sum())


@dataclass
class Comparison:
    """Errors are relative to each tensor's own gradient or change."""

    compared: int = 0
    largest: float = 0.0  # among the errors that are within the fixed tolerance
    # Beyond it, but the reference is as uncertain: the error, and what was allowed.
    sensitive: dict[Key, tuple[float, float]] = field(default_factory=dict)
    zero: set[str] = field(default_factory=set)  # weights whose gradient is nothing but rounding
    differing: dict[Key, str] = field(default_factory=dict)


class Reference:
    def __init__(self, run: Callable[[Arrays], Outcome], start: Arrays, dtype: str, widens: bool = False) -> None:
        """`dtype` is the narrowest that the run computes in. One that `widens` takes float64 weights too."""
        self._run, self._start, self._dtype, self._widens = run, start, dtype, widens
        self._expected = run(start)
        if not all(np.isfinite(array).all() for array in self._expected.values()):
            raise ModelError(
                "training on one device gives values that are not finite, so there is nothing to compare with; "
                "look for NaN or inf in the batch, or lower the learning rate"
            )

    @cached_property
    def _noise(self) -> dict[Key, float]:
        """How far the reference itself moves in float64, or with its weights nudged one way and the opposite way."""
        first = Key("loss", "", 1)
        if not np.isclose(self._run(self._start)[first], self._expected[first], rtol=1e-6, atol=0):
            raise ModelError(
                "the model gives another loss each time, even with dropout off, so no two runs can be compared; "
                "switch its random ops off while verifying"
            )
        noise = dict.fromkeys(self._expected, 0.0) | (self._rounding() if self._widens else {})
        size = max(_NUDGE, _ROUNDING[self._dtype])
        for nudge in (size, -size):
            rng = np.random.default_rng(0)
            nudged = {
                name: array + array * nudge * rng.standard_normal(array.shape, "float32")
                for name, array in self._start.items()
                if array.dtype.kind == "f"
            }
            for key, array in self._run(self._start | nudged).items():
                noise[key] = max(noise[key], _norm(array - self._expected[key]))
        return noise

    def _rounding(self) -> dict[Key, float]:
        """No nudge shows rounding that always goes one way, as in a softmax over a large vocabulary."""
        wide = {name: a.astype("float64") if a.dtype == "float32" else a for name, a in self._start.items()}
        try:
            exact = self._run(wide)
        except (TypeError, ValueError, RuntimeError):
            return {}  # the model names float32 somewhere, or an op has no float64 kernel
        return {key: _norm(array - self._expected[key]) for key, array in exact.items()}

    @cached_property
    def _typical(self) -> float:
        grads = [array for key, array in self._expected.items() if key.kind == "gradient"]
        return math.sqrt(sum(_norm(grad) ** 2 for grad in grads) / max(sum(grad.size for grad in grads), 1))

    def _allowed(self, key: Key, size: float) -> float:
        allowed = size * max(_TOLERANCE[key.kind], _ROUNDINGS * _ROUNDING[self._dtype])
        if key.kind == "change" and size:  # each update rounds the weight itself
            allowed += key.update * _ROUNDING["float32"] * _norm(self._start[key.name])
        return allowed

    def compare(self, found: Outcome) -> Comparison:
        result = Comparison()
        for key, array in found.items():
            expected = self._expected[key]
            size, own, error = _norm(expected), _norm(array), _norm(array.reshape(expected.shape) - expected)
            allowed, relative = self._allowed(key, size), error / (size or 1.0)
            result.compared += 1
            if error <= allowed:
                result.largest = max(result.largest, relative)
            elif key.kind == "gradient" and max(own, size) <= _ZERO * self._typical * math.sqrt(array.size):
                result.zero.add(key.name)
            elif error <= (allowed := allowed + _MARGIN * self._noise[key]):
                result.sensitive[key] = relative, allowed / (size or 1.0)
            elif key.kind == "loss":
                result.differing[key] = f"{key} is {array:.7g}, but should be {expected:.7g}"
            else:
                result.differing[key] = (
                    f"{key} is off by {error:.3g}, where rounding explains {allowed:.2g}; "
                    f"the norm of its {'change' if key.kind == 'change' else 'values'} is {own:.4g}, "
                    f"and should be {size:.4g}"
                )
        return result
