"""A parameter whose values only the engine has. It can still be written to; reading it is an error that says why.

One that keeps a copy, in low precision, gets its values back instead when a layer is called or its methods need them.
"""

from collections.abc import Callable
from functools import cache, wraps
from types import BuiltinFunctionType, FunctionType
from typing import Any
from weakref import WeakMethod

import paddle

from autostrategy.backend import modes, tensors
from autostrategy.backend.tensors import Tensor
from autostrategy.errors import ModelError

# Given a weight's name and a function that changes a tensor in place, applies that to the weight.
Editor = Callable[[str, Callable[[Tensor], object]], None]

RELEASED = (
    "the model's own weights were released, because the strategy shards or splits them or keeps them in low "
    "precision; use them within `with engine.whole_weights():` on every rank, or call engine.state_dict() or "
    "engine.predict(). After offload_states(), call reload_states()"
)
_COPYING = "numpy __array__ __deepcopy__ __reduce_ex__ cpu clone tolist item __getitem__ __float__".split()
_COPYING += "value to _to _copy_to".split()
_OPERATORS = "add radd sub rsub mul rmul truediv rtruediv pow rpow matmul rmatmul neg abs lt le gt ge".split()
# What Paddle asks of a parameter before it saves, moves or transposes it.
_WANTS_VALUES = frozenset("_is_initialized value get_tensor place T mT _to _copy_to".split())
_NOT_WRITES = ("detach_", "requires_grad_", "share_memory_")
_EDITOR, _COPY = "autostrategy_editor", "autostrategy_copy"
_wrapped_ops: set[Callable[..., Any]] = set()


def has_values(param: Any) -> bool:
    """Unlike its own method, this gives none back."""
    return bool(paddle.Tensor._is_initialized(param))


def is_released(param: Any) -> bool:
    """Paddle's initializers and `assign` give a parameter memory again without calling any of its methods."""
    return isinstance(param, _Released) and not has_values(param)


def stays_released(param: Any) -> bool:
    """Whether it has no values, and no copy to take them from."""
    if is_released(param) and (copy := getattr(param, _COPY, None)) is not None:
        with modes.eager():
            values = tensors.empty(param.shape, tensors.dtype_name(param.dtype))
            tensors.assign(values, copy)
        restore(param)
        tensors.share(param.get_tensor(), values)
    return is_released(param)


def release(param: Any, name: str, editor: Editor | None, copy: Tensor = None) -> None:
    _explain_ops()
    param._clear_data()
    setattr(param, _COPY, copy)
    if not isinstance(param, _Released):
        param.__class__ = _released_class(param.__class__)
    if editor is not None:
        setattr(param, _EDITOR, (name, WeakMethod(editor)))  # the model keeps no engine alive


def restore(param: Any) -> None:
    """Make it an ordinary parameter again, which is about to get memory or has some."""
    if isinstance(param, _Released):
        param.__class__ = type(param).__bases__[1]
        vars(param).pop(_EDITOR, None)
        vars(param).pop(_COPY, None)


def refuse_call(layer: Any, inputs: Any) -> None:
    """In an eager region the layers' tables are no dicts, and give the engine's tensors."""
    tables = (each._parameters for each in layer.sublayers(include_self=True))
    own = (param for table in tables if isinstance(table, dict) for param in table.values())
    if paddle.in_dynamic_mode() and any(map(stays_released, own)):
        raise ModelError(RELEASED)


class _Released:
    def __repr__(self) -> str:
        return "Parameter(released)" if is_released(self) else super().__repr__()

    def __str__(self) -> str:
        return "Parameter(released)" if is_released(self) else super().__str__()

    def detach(self) -> Any:
        """Itself, so that a write to the result is not lost."""
        return self if stays_released(self) else paddle.Tensor.detach(self)

    def __getattribute__(self, name: str) -> Any:
        if name in _WANTS_VALUES:
            stays_released(self)
        return object.__getattribute__(self, name)

    @property
    def T(self) -> Any:
        _refuse_released([self])
        return paddle.Tensor.T.__get__(self)

    @property
    def mT(self) -> Any:
        _refuse_released([self])
        return paddle.Tensor.mT.__get__(self)

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, value: Any) -> None:
        _refuse_released([value])
        restore(self)
        self.data = value


def _refuse_released(values: Any) -> None:
    if any(map(stays_released, values)):
        raise ModelError(RELEASED)


def _explaining(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        try:
            return function(*args, **options)
        except (RuntimeError, ValueError) as error:
            given = (*args, *options.values())
            if any(is_released(each) for arg in given for each in (arg if isinstance(arg, list | tuple) else [arg])):
                raise ModelError(RELEASED) from error
            raise

    return call


def _checking(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(target: Any, *args: Any, **options: Any) -> Any:
        _refuse_released(value for value in (*args, *options.values()) if isinstance(value, _Released))
        return method(target, *args, **options)

    return call


def is_paddles_op(function: Any) -> bool:
    """Whether it is one of Paddle's compiled functions, with or without our explanation."""
    return isinstance(function, BuiltinFunctionType) or (type(function) is FunctionType and function in _wrapped_ops)


@cache
def _explain_ops() -> None:
    """Paddle's functions ask a tensor nothing before they read it, so only they can tell that it was released."""
    for name, function in list(vars(paddle._C_ops).items()):
        if isinstance(function, BuiltinFunctionType):
            setattr(paddle._C_ops, name, explaining := _explaining(function))
            _wrapped_ops.add(explaining)
    paddle.nn.Layer._transform = _checking(paddle.nn.Layer._transform)  # behind `to`, for each parameter
    for name in ("set_value", "copy_", "__setitem__"):  # two of them would copy nothing, in silence
        setattr(paddle.Tensor, name, _checking(getattr(paddle.Tensor, name)))


def _refuse(method: Any, param: Any, *args: Any, **options: Any) -> Any:
    raise ModelError(RELEASED)


def _explain(method: Any, param: Any, *args: Any, **options: Any) -> Any:
    """Some methods, such as is_floating_point(), need no values."""
    try:
        return method(param, *args, **options)
    except (RuntimeError, ValueError) as error:
        raise ModelError(RELEASED) from error


def _replace(method: Any, param: Any, *args: Any, **options: Any) -> Any:
    """It is whole again until the engine takes it over."""
    given = [*args, *options.values()]
    if any(value is param for value in given):
        return param
    _refuse_released(given)
    # copy_() would give a tensor without memory the name and the stop_gradient of its source.
    blank = tensors.empty(param.shape, tensors.dtype_name(param.dtype))
    tensors.share(param.get_tensor(), blank)
    try:
        return method(param, *args, **options)
    except BaseException:
        param._clear_data()
        raise


def _edit(method: Any, param: Any, *args: Any, **options: Any) -> Any:
    _refuse_released(value for value in (*args, *options.values()) if value is not param)
    name, reference = getattr(param, _EDITOR, ("", lambda: None))
    if (editor := reference()) is None:
        raise ModelError(RELEASED)
    editor(name, lambda whole: method(whole, *(whole if arg is param else arg for arg in args), **options))
    return param


def _handled(method: Any, handler: Callable[..., Any]) -> Callable[..., Any]:
    def call(param: Any, *args: Any, **options: Any) -> Any:
        return handler(method, param, *args, **options) if stays_released(param) else method(param, *args, **options)

    return call


@cache
def _released_class(cls: type) -> type:
    reads = [*paddle.tensor.tensor_method_func, *(f"__{name}__" for name in _OPERATORS), "astype"]
    writes = [name for name in dir(cls) if name[-1] == "_" != name[0] and name not in _NOT_WRITES]
    handlers = {
        **dict.fromkeys(reads, _explain),
        **dict.fromkeys(_COPYING, _refuse),
        **dict.fromkeys([*writes, "__setitem__"], _edit),
        **dict.fromkeys(["set_value", "copy_"], _replace),
    }
    found = {name: getattr(cls, name, None) for name in handlers}
    methods = {name: _handled(method, handlers[name]) for name, method in found.items() if callable(method)}
    return type(cls.__name__, (_Released, cls), methods)
