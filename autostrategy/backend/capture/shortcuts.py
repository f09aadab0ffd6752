"""Sparing Paddle's tracer the work that it repeats at every op, for every weight and at every call of a layer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import paddle
from paddle.nn.layer import layers

from autostrategy.backend.capture.gpu_ops import tracing_gpu_ops
from autostrategy.backend.stacks import short_stacks

_create_parameter = paddle.pir.core.create_parameter


def create_parameter(*args: Any, **options: Any) -> Any:
    """Paddle's, for a parameter that is never initialized. It copies the startup program's table of all so far."""
    startup = paddle.pir.core.switch_startup_program(paddle.static.Program())
    try:
        return _create_parameter(*args, **options)
    finally:
        paddle.pir.core.switch_startup_program(startup)


@contextmanager
def quick_tracing() -> Iterator[None]:
    """Within, tracing takes time in proportion to the model's depth, and gives the ops that a GPU build would."""
    parameters = _replaced([(paddle.pir.core, "create_parameter", create_parameter)])
    with parameters, without_layer_labels(), short_stacks(), tracing_gpu_ops():
        yield


def without_layer_labels() -> AbstractContextManager[None]:
    """Paddle lists all ops of the program twice for each layer, to label them with what the graph does not read."""
    return _replaced([(layers, "name_struct", nullcontext)])


@contextmanager
def _replaced(replacements: list[tuple[Any, str, Any]]) -> Iterator[None]:
    originals = [(module, name, getattr(module, name)) for module, name, _ in replacements]
    try:
        for module, name, replacement in replacements:
            setattr(module, name, replacement)
        yield
    finally:
        for module, name, original in originals:
            setattr(module, name, original)
