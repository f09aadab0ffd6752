"""Switching off, for a while, what makes a model's result depend on how its batch is split."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle
from paddle import nn
from paddle.nn.layer.norm import _BatchNormBase
from paddle.nn.layer.rnn import RNNBase

from autostrategy.backend import modes
from autostrategy.backend.capture.model import Model
from autostrategy.backend.capture.programs import ProgramModel
from autostrategy.backend.capture.tracer import LayerModel

_DROPOUTS = (nn.Dropout, nn.Dropout2D, nn.Dropout3D, nn.AlphaDropout, nn.FeatureAlphaDropout)
_RATE = 2  # among the operands of dropout


def _set(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _layers(model: Model) -> list[Any]:
    return [layer for _, layer in model.layers.values()] if isinstance(model, LayerModel) else []


def _training_ops(model: Model, *names: str) -> list[Any]:
    ops = model._needed() if isinstance(model, ProgramModel) else []
    return [op for op in ops if op.name() in names and not op.attrs()["is_test"]]


@contextmanager
def without_dropout(model: Model) -> Iterator[list[Any]]:
    """Yields the places whose rate is now 0. Calls of the dropout function join them as the model runs."""
    places: list[Any] = []
    dropout = paddle._C_ops.dropout

    def keep_all(x: Any, seed: Any, rate: Any, is_test: bool, *rest: Any) -> Any:
        if not is_test and not places:
            places.append(dropout)
        return dropout(x, seed, rate if is_test else 0.0, is_test, *rest)

    with ExitStack() as stack:
        _set(stack, paddle._C_ops, "dropout", keep_all)
        for layer in _layers(model):
            rate = "p" if isinstance(layer, _DROPOUTS) else "dropout" if isinstance(layer, RNNBase) else None
            if rate and getattr(layer, rate):
                _set(stack, layer, rate, 0.0)
                places.append(layer)
        for op in _training_ops(model, "pd_op.dropout"):
            with modes.building(op.get_parent_block().program):
                paddle.pir.set_insertion_point(op)
                zero = paddle.full([1], 0.0, "float32")
            stack.callback(op.operand(_RATE).set_source, op.operand_source(_RATE))
            op.operand(_RATE).set_source(zero)
            places.append(op)
        yield places


@contextmanager
def frozen_statistics(model: Model) -> Iterator[list[Any]]:
    """Yields the batch norms that now use their running statistics."""
    layers = [layer for layer in _layers(model) if isinstance(layer, _BatchNormBase | nn.BatchNorm)]
    ops = _training_ops(model, "pd_op.batch_norm", "pd_op.batch_norm_")
    with ExitStack() as stack:
        for layer in layers:
            _set(stack, layer, "_use_global_stats", True)
        for op in ops:
            stack.callback(op.set_bool_attr, "use_global_stats", op.attrs()["use_global_stats"])
            op.set_bool_attr("use_global_stats", True)
        yield [*layers, *ops]
