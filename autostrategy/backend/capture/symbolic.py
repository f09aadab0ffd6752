"""Making Paddle's symbolic values behave as eager tensors do, for the Python that is being traced."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from typing import Any, Protocol

import numpy as np
import paddle
from paddle.utils import inplace_utils

from autostrategy.backend import modes, tensors
from autostrategy.backend.capture.breaks import GraphBreak, is_users
from autostrategy.backend.capture.patching import Replacement
from autostrategy.backend.capture.sizes.tracking import shape_of

Value, Tensor = paddle.pir.Value, paddle.Tensor

_ON_HOST = {
    "numpy": ".numpy() reads a tensor on the host",
    "tolist": ".tolist() reads a tensor on the host",
    "__array__": "NumPy is given a tensor",
    "__float__": "float() reads a tensor on the host",
    "register_hook": "a tensor is given a gradient hook",
}
_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor".split()
_OPERATORS = [f"__{side}{name}__" for name in _BINARY for side in ("", "r")] + [
    f"__{name}__" for name in "eq ne lt le gt ge".split()
]
_OTHER_SPECIALS = "__neg__ __abs__ __invert__ __getitem__ __setitem__ __bool__ __int__ __index__".split()
_ABOUT_TYPE = frozenset("dim ndimension element_size is_contiguous is_dist is_floating_point is_complex".split())


class Recorder(Protocol):
    @property
    def is_symbolic(self) -> bool:
        """Whether this thread is building the graph just now."""

    def converted(self, item: Any) -> Any:
        """The value that stands for an eager tensor. Anything else is returned as it is."""

    def guard(self, value: Any, kind: type) -> Any: ...

    def busy_experts(self, value: Any) -> list[Any] | None: ...

    def write(self, target: Any, new: Any) -> Any: ...

    def flush(self) -> None: ...

    def stop_gradient(self, value: Any) -> None: ...

    def note_number(self, value: Any) -> None: ...

    def note_write(self, tensor: Any) -> None:
        """To an eager tensor, in a way that Paddle does not count."""


def _called_by_user() -> bool:
    return is_users(sys._getframe(2).f_code.co_filename)


def _length(item: Any) -> Any:
    return _sizes(item)[0] if type(item) is Value else len(item)


def _is_instance(item: Any, kinds: Any) -> bool:
    return isinstance(item, kinds) or (type(item) is Value and issubclass(Tensor, kinds))


# For the globals of the model's modules: Python's own `len` can return only an int, and a value is no `Tensor`.
BUILTINS = {"len": _length, "isinstance": _is_instance}


def _sizes(value: Any) -> list[Any]:
    sizes = shape_of(value)
    if -1 not in sizes:
        return sizes
    whole = paddle.shape(value)
    return [whole[axis] if size < 0 else size for axis, size in enumerate(sizes)]


def _known_length(value: Any) -> int:
    if (size := shape_of(value)[0]) < 0:
        raise GraphBreak("Python loops over a tensor whose length depends on the data")
    return int(size)


def _breaking(cause: str) -> Callable[..., Any]:
    def method(*args: Any, **options: Any) -> Any:
        raise GraphBreak(cause)

    return method


def _properties(recorder: Recorder) -> dict[str, Any]:
    """Paddle's own code gets what it always did."""
    size, place, flag = (inspect.getattr_static(Value, name) for name in ("size", "place", "stop_gradient"))

    def shape(value: Any) -> Any:
        return _sizes(value) if _called_by_user() else shape_of(value)

    def count(value: Any) -> Any:
        sizes = shape_of(value)
        return math.prod(sizes) if _called_by_user() and -1 not in sizes else size.fget(value)

    def set_flag(value: Any, stops: bool) -> None:
        if _called_by_user():
            recorder.stop_gradient(value) if stops else recorder.flush()
        flag.fset(value, stops)

    return {
        "shape": property(shape),
        "size": property(count),
        "place": property(lambda value: modes.place() if _called_by_user() else place.fget(value)),
        "stop_gradient": property(flag.fget, set_flag),
        "data": property(Value.detach, partial(_replace_data, recorder)),
    }


def _methods(recorder: Recorder) -> dict[str, Any]:
    item, set_item = Value.item, Value.__setitem__

    def number(value: Any, *indices: int) -> Any:
        found = item(value, *indices).detach().clone().reshape([])
        recorder.note_number(found)
        return found

    def assign_item(value: Any, index: Any, new: Any) -> None:
        recorder.flush()
        result = set_item(value, index, recorder.converted(new))
        recorder.flush()
        if not result.stop_gradient:
            value.stop_gradient = False

    def fill(value: Any, number: Any) -> Any:
        return recorder.write(value, paddle.full_like(value, number))

    def copy(value: Any, source: Any, *blocking: Any) -> Any:
        return recorder.write(value, paddle.assign(recorder.converted(source)).astype(value.dtype))

    def items(value: Any) -> Iterator[Any]:
        experts = recorder.busy_experts(value) if shape_of(value)[0] < 0 else None
        return iter([value[index] for index in range(_known_length(value))] if experts is None else experts)

    def text(value: Any, form: str) -> str:
        if form:
            raise GraphBreak("a tensor's value is formatted as text")
        return str(value)

    def operator(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(value: Any, other: Any, *rest: Any) -> Any:
            other = other.item() if isinstance(other, np.integer) else other  # as a product of sizes may be
            if isinstance(other, np.ndarray):  # Paddle would take it for a number, and crash
                if other.dtype.name != tensors.dtype_name(value.dtype):
                    raise GraphBreak("a tensor meets a NumPy array of another type")
                other = paddle.assign(other).reshape(other.shape)
            return method(value, recorder.converted(other), *rest)

        return call

    return {
        **{name: _breaking(cause) for name, cause in _ON_HOST.items()},
        **{name: operator(getattr(Value, name)) for name in _OPERATORS},
        "__bool__": lambda value: recorder.guard(value, bool),
        "__int__": lambda value: recorder.guard(value, int),
        "__index__": lambda value: recorder.guard(value, int),
        "__len__": _known_length,
        "__iter__": items,
        "__format__": text,
        "__setitem__": assign_item,
        "item": number,
        "fill_": fill,
        "zero_": lambda value: fill(value, 0),
        "copy_": copy,
        "set_value": copy,
    }


@cache
def _tensor_methods() -> dict[str, Any]:
    public = (name for name in vars(Tensor) if not name.startswith("_") and name not in _ABOUT_TYPE)
    names = [*public, *_OPERATORS, *_OTHER_SPECIALS, *_ON_HOST]
    found = {name: inspect.getattr_static(Tensor, name) for name in names}
    is_kept = {"get_tensor", "data_ptr", "value"}.__contains__  # other threads and this package need them
    return {name: each for name, each in found.items() if inspect.isroutine(each) and not is_kept(name)}


def _redirected(recorder: Recorder, name: str, method: Any) -> Callable[..., Any]:
    """An eager tensor's method would run at once, and its result would be taken for a constant."""

    def call(tensor: Any, *args: Any, **options: Any) -> Any:
        if recorder.is_symbolic:
            return getattr(recorder.converted(tensor), name)(*args, **options)
        if name == "set_value":
            recorder.note_write(tensor)
        return method.__get__(tensor)(*args, **options)

    return call


def _in_place(recorder: Recorder) -> Callable[[str], Callable[..., Any]]:
    """In a static graph, Paddle's `f_` looks `f` up by `eval`, and leaves the operand as it was."""

    def look_up(name: str) -> Callable[..., Any]:
        function = eval(name, vars(inplace_utils))

        @wraps(function)
        def call(*args: Any, **options: Any) -> Any:
            if name.endswith(".where") or not args:  # its target is not the first argument
                raise GraphBreak(f"{name.rpartition('.')[2]}_() works in place")
            target = recorder.converted(args[0])
            return recorder.write(target, function(target, *args[1:], **options))

        return call

    return look_up


def eager_behaviour(recorder: Recorder) -> Iterator[Replacement]:
    yield from [(Value, name, each) for name, each in (_properties(recorder) | _methods(recorder)).items()]
    yield from [(Tensor, name, _redirected(recorder, name, each)) for name, each in _tensor_methods().items()]
    data = vars(Tensor)["data"]
    get = lambda tensor: tensor.detach() if recorder.is_symbolic else data.__get__(tensor)  # noqa: E731
    yield Tensor, "data", property(get, _set_data(recorder, data))
    yield inplace_utils, "eval", _in_place(recorder)
    yield inplace_utils, "check_view_value", lambda value: False


def _replace_data(recorder: Recorder, target: Any, new: Any) -> None:
    if target.stop_gradient or (target.shape, target.dtype) != (new.shape, new.dtype):
        raise GraphBreak("a tensor's data is replaced")
    with paddle.no_grad():
        target.copy_(new)


def _set_data(recorder: Recorder, data: Any) -> Callable[[Any, Any], None]:
    def assign(tensor: Any, new: Any) -> None:
        if recorder.is_symbolic:
            _replace_data(recorder, tensor, new)
        else:
            recorder.note_write(tensor)
            data.__set__(tensor, new)

    return assign
