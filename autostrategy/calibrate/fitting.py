"""From timed ops to a rate for each kind."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations

import numpy as np

from autostrategy.cost.model import OpCost, names
from autostrategy.graph import Op


def _non_negative(amounts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Least squares. There are so few columns that every subset can be tried."""
    scale = np.maximum(amounts.max(axis=0), 1e-300)
    used, best, least = np.flatnonzero(amounts.any(axis=0)), np.zeros(amounts.shape[1]), np.inf
    for columns in (list(subset) for size in range(len(used)) for subset in combinations(used, size + 1)):
        rate = np.zeros_like(best)
        rate[columns] = np.linalg.lstsq((amounts / scale)[:, columns], seconds, rcond=None)[0] / scale[columns]
        error = np.square(amounts @ rate - seconds).sum()
        if (rate >= 0).all() and error < least:
            best, least = rate, error
    return best


def fit(timed: Iterable[tuple[Op, OpCost, float]]) -> dict[str, list[float]]:
    samples: dict[str, list[tuple[OpCost, float]]] = defaultdict(list)
    everything = list(timed)
    for op, done, seconds in everything:
        for name in names(op, done):
            samples[name].append((done._replace(touched=0) if done.sent else done, max(seconds, 1e-7)))
    # Without an op that does nothing, a kind that was seen at one size might cost the same at all.
    empty = OpCost(1, 0, 0, 0), float(np.percentile([max(seconds, 1e-7) for *_, seconds in everything], 20))
    rates = {}
    for name, rows in samples.items():
        is_sized = any(any(done[1:]) for done, _ in rows)
        amounts, times = (np.array(column, float) for column in zip(*rows, *[empty] * is_sized))
        weights = times**-0.5  # between equal errors in seconds and in percent
        rates[name] = _non_negative(amounts * weights[:, None], times * weights).tolist()
    return rates
