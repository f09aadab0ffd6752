"""Whether the user's own copy of a weight takes memory now."""

from collections.abc import Iterator
from contextlib import contextmanager

from autostrategy.backend.state.released import has_values
from autostrategy.backend.state.scope import ScopeWeight
from autostrategy.backend.state.weights import EagerWeight, Weight


def is_resident(weight: Weight) -> bool:
    """False for a lazy weight, a released one, and one whose startup program has not run."""
    if isinstance(weight, ScopeWeight):
        return bool(weight.dense._is_initialized())
    return not isinstance(weight, EagerWeight) or has_values(weight.param)


@contextmanager
def borrowed(weight: Weight | None) -> Iterator[None]:
    """A lazy weight that is read within is lazy again afterwards."""
    if not isinstance(weight, EagerWeight) or is_resident(weight) or not getattr(weight.param, "_init_func", None):
        yield
        return
    initializer = weight.param._init_func
    try:
        yield
    finally:
        weight.param._clear_data()
        weight.param._init_func = initializer
