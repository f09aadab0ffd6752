"""Sparing Paddle's tracer the work that it repeats at every op, at every call of a layer, and in every trace."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from types import CellType, CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import paddle
from paddle.jit.dy2static import convert_call_func, program_translator
from paddle.nn.layer import layers

from autostrategy.backend.stacks import short_stacks

# For the user's code: its translation, without the user's globals and closure, which may hold a whole model.
_translated: WeakKeyDictionary[CodeType, tuple[CodeType, dict[str, Any], Any, Any]] = WeakKeyDictionary()


def _code_of(called: Any) -> object:
    """What the layers of one class, or their methods of one name, have in common."""
    if isinstance(called, paddle.nn.Layer):
        return type(called)
    if inspect.ismethod(called) and isinstance(called.__self__, paddle.nn.Layer):
        return called.__func__
    return called if inspect.isfunction(called) else None


def _once_for_each_code(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    answers: dict[object, Any] = {}

    def remembering(called: Any) -> Any:
        code = _code_of(called)
        if code in answers:
            return answers[code]
        answer = function(called)
        if code is not None and not inspect.ismethod(answer):  # a bound method belongs to one layer
            answers[code] = answer
        return answer

    return remembering


def _translating_once(translate: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """A later trace gets the same code, with the globals and the closure as they are by then."""

    def reusing(self: Any, function: Any) -> Any:
        function = inspect.unwrap(function)
        key, closure = function.__code__, inspect.getclosurevars(function).nonlocals
        own = {name: value for name, value in function.__globals__.items() if not name[:2] == name[-2:] == "__"}
        if key in _translated and _translated[key][1]["__source__"] == key.co_filename:
            code, injected, defaults, keywords = _translated[key]
            cells = tuple(CellType(closure[name]) for name in code.co_freevars)
            found = FunctionType(code, injected | own, function.__name__, defaults, cells or None)
            found.__kwdefaults__ = keywords
            return found
        found = translate(self, function)
        if closure.keys() >= set(found.__code__.co_freevars):  # a recursive function holds itself
            injected = {name: value for name, value in found.__globals__.items() if name not in own}
            injected["__source__"] = key.co_filename  # equal code in two files compares as equal
            _translated[key] = found.__code__, injected, found.__defaults__, found.__kwdefaults__
        return found

    return reusing


_create_parameter = paddle.pir.core.create_parameter


def create_parameter(*args: Any, **options: Any) -> Any:
    """Paddle's, for a parameter that is never initialized. It copies the startup program's table of all so far."""
    startup = paddle.pir.core.switch_startup_program(paddle.static.Program())
    try:
        return _create_parameter(*args, **options)
    finally:
        paddle.pir.core.switch_startup_program(startup)


_functions_of = convert_call_func.get_module_functions


@cache
def _members(modules: tuple[Any, ...]) -> frozenset[int]:
    return frozenset(id(function) for module in modules for function in _functions_of(module))


def _looking_up(is_unsupported: Callable[[Any], bool]) -> Callable[[Any], bool]:
    members = _members(tuple(convert_call_func.BUILTIN_LIKELY_MODULES))
    return lambda called: id(called) in members or is_unsupported(called)


@contextmanager
def quick_tracing() -> Iterator[None]:
    """Within, tracing takes time in proportion to the model's depth, and gives the same ops."""
    translator = program_translator.FunctionCache
    replacements: list[tuple[Any, str, Any]] = [
        # It searches all of NumPy for each callee.
        (convert_call_func, "is_unsupported", _once_for_each_code(_looking_up(convert_call_func.is_unsupported))),
        (convert_call_func, "get_module_functions", lambda module: []),
        # It translates forward() again for each layer, and in each trace.
        (convert_call_func, "convert_to_static", _once_for_each_code(convert_call_func.convert_to_static)),
        (translator, "_convert", _translating_once(translator._convert)),
        (paddle.pir.core, "create_parameter", create_parameter),
    ]
    with _replaced(replacements), without_layer_labels(), short_stacks():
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
