"""Finding the arrays in a pickle of `paddle.save`, without reading them and without running what it names."""

import math
import os
import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import numpy as np

from autostrategy.checkpoint.plain.stored import OpenFile, Stored, unreadable
from autostrategy.errors import CheckpointError

_SPLIT_ARRAYS = "UnpackBigParamInfor@@"
_LONGEST_KEY = 4096


class _Span(NamedTuple):
    offset: int
    length: int
    is_text: bool = False


class _Text(str):
    """It knows its place, in case it turns out to be an array's bytes."""

    span: _Span


class _Object:
    """Takes the place of an array, a dtype or a scalar, and keeps what NumPy would have been given."""

    def __init__(self, *args: Any) -> None:
        self.args = args
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Array(_Object):
    pass


def _from_buffer(data: Any, dtype: Any, shape: Any, order: str) -> _Array:
    array = _Array()
    array.state = 1, shape, dtype, order == "F", data
    return array


_ALLOWED: dict[str, Callable[..., Any]] = {
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "numpy.core.multiarray.scalar": _Object,
    "numpy.ndarray": _Object,
    "numpy.dtype": _Object,
    "collections.OrderedDict": OrderedDict,
    "builtins.tuple": tuple,
    "builtins.bytes": lambda: _Span(0, 0),
    "_codecs.encode": lambda text, _: text.span,
}


def _skipping(width: int, is_text: bool = False) -> Callable[["_Scanner"], None]:
    """For an opcode that is followed by a length of `width` bytes, and then by the data."""
    return lambda scanner: scanner.skip(width, is_text)


class _Scanner(pickle._Unpickler):
    """Python's own unpickler, since the one in C cannot be told to skip bytes."""

    dispatch = pickle._Unpickler.dispatch | {
        pickle.FRAME[0]: lambda scanner: scanner.stream.read(8),  # frames only serve to read ahead
        pickle.SHORT_BINBYTES[0]: _skipping(1),
        pickle.BINBYTES[0]: _skipping(4),
        pickle.BINBYTES8[0]: _skipping(8),
        pickle.BYTEARRAY8[0]: _skipping(8),
        pickle.READONLY_BUFFER[0]: lambda scanner: None,
        pickle.BINUNICODE[0]: _skipping(4, is_text=True),
        pickle.SHORT_BINSTRING[0]: _skipping(1, is_text=True),
        pickle.BINSTRING[0]: _skipping(4, is_text=True),
    }
    append: Callable[[Any], None]

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream)
        self.stream = stream

    def skip(self, width: int, is_text: bool) -> None:
        length = int.from_bytes(self.stream.read(width), "little")
        span = _Span(self.stream.tell(), length, is_text)
        if is_text:
            text = _Text(self.stream.read(min(length, _LONGEST_KEY)).decode(errors="replace"))
            text.span = span
        self.stream.seek(span.offset + length, os.SEEK_SET)
        self.append(text if is_text else span)

    def find_class(self, module: str, name: str) -> Any:
        known = f"{module}.{name}".replace("numpy._core.", "numpy.core.").replace("__builtin__.", "builtins.")
        if known not in _ALLOWED:
            raise CheckpointError(
                f"{self.stream.name} holds an object of {module}.{name}, and loading that would run its code; if you "
                "trust the file, read it with paddle.load and save a dict of its arrays alone"
            )
        return _ALLOWED[known]


def tensors_in(file: OpenFile) -> dict[str, Stored]:
    try:
        with file.path.open("rb") as stream:
            content = _Scanner(stream).load()
        items = content.items() if isinstance(content, dict) else ()
        # Outside a state dict, Paddle saves a tensor as its name and its array.
        values = {str(key): each[1] if type(each) is tuple and len(each) == 2 else each for key, each in items}
        found = {key: _stored(file, each) for key, each in values.items() if isinstance(each, _Array)}
    except CheckpointError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        cause = "it ends early" if isinstance(error, EOFError) else "it is damaged, or is not a file of paddle.save"
        raise unreadable(file.path, cause) from None
    if _SPLIT_ARRAYS in values:
        raise CheckpointError(
            f"{file.path} has arrays that an old pickle protocol cut into pieces; read it with paddle.load and save it "
            "again with protocol=4"
        )
    if not found:
        raise CheckpointError(f"{file.path} is not a dict of arrays; pass what paddle.save(model.state_dict()) writes")
    return found


def _stored(file: OpenFile, array: _Array) -> Stored:
    _, shape, described, is_fortran, data = array.state
    dtype, byte_order = np.dtype(str(described.args[0])), described.state[1]
    # Python 2 wrote bytes as strings, without encoding them.
    span = data.span._replace(is_text=False) if isinstance(data, _Text) else data
    nbytes = math.prod(shape) * dtype.itemsize
    name = "bfloat16" if dtype == np.uint16 else f"big-endian {dtype.name}" if byte_order == ">" else dtype.name
    if dtype.hasobject:
        return Stored(file, 0, name, tuple(shape))
    if min(shape, default=0) < 0 or not nbytes <= span.length <= (1 + span.is_text) * nbytes:
        raise ValueError("the bytes do not fit the shape")
    return Stored(file, span.offset, name, tuple(shape), bool(is_fortran), span.length if span.is_text else 0)
