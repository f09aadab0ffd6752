"""Taking the nest of a batch apart, and telling which of its leaves have a row for each sample."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from autostrategy.backend.capture.encoded import encode
from autostrategy.backend.capture.nests import Held
from autostrategy.backend.capture.specs import LABELS, Doubt, Kind, Spec, Step
from autostrategy.engine.arrays import as_array, is_array, is_numbers
from autostrategy.errors import ModelError

Path = tuple[Step, ...]
NO_SAMPLES = "the batch has no samples; pass arrays whose first dimension counts them"
_CHANGES = 3  # in a row, after which a number or a string is fed, lest every batch need a new plan
_NOTHING = np.zeros((), np.uint8)


class Leaf(NamedTuple):
    spec: Spec
    array: np.ndarray  # of arrays, if it is ragged


def name_of(path: Path, is_only: bool = False) -> str:
    """As the user would index the batch. With `is_only` it lies in the only input, or in the only label."""
    keys = "".join("[:]" if step.key is None else f"[{step.key!r}]" for step in path[1 + is_only :])
    return ("labels" if path[0] == LABELS else "inputs") + keys


def _children(item: Any) -> dict[Step, Any] | None:
    """None for what is no container."""
    if isinstance(item, Mapping):
        return {Step(dict, key): value for key, value in item.items()}
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return {Step(type(item), f.name): getattr(item, f.name) for f in dataclasses.fields(item) if f.init}
    if isinstance(item, tuple) and hasattr(item, "_fields"):
        return {Step(type(item), key): value for key, value in zip(item._fields, item)}
    if isinstance(item, list | tuple):
        return {Step(list if isinstance(item, list) else tuple, key): value for key, value in enumerate(item)}
    return None


def _normal(item: Any) -> Any:
    """An array of strings or of objects is a list."""
    return item.tolist() if isinstance(item, np.ndarray) and not is_array(item) else item


def _length(item: Any) -> int | None:
    if not is_array(item):
        return None
    shape = item.shape if hasattr(item, "shape") else np.shape(item)
    return (1 if shape[0] is None or shape[0] < 0 else shape[0]) if len(shape) else None


def _lengths(item: Any, in_lists: bool) -> Iterator[int]:
    """Of the arrays, and with `in_lists` of the lists too, unless they hold arrays of one length."""
    item = _normal(item)
    if (length := _length(item)) is not None:
        yield length
    elif isinstance(item, list):
        inner = set(map(_length, item))
        if in_lists and item:
            yield len(item) if len(inner) > 1 or None in inner else inner.pop() or 0
    else:
        for child in (_children(item) or {}).values():
            yield from _lengths(child, in_lists)


def count_samples(fields: Sequence[Any], shares_single_rows: bool) -> int:
    """The length that most arrays have, or else the first. One row is shared, unless the first array has no more."""
    lengths = list(_lengths(tuple(fields), False)) or list(_lengths(tuple(fields), True))
    longer = [length for length in lengths if length != 1]
    if not longer or (lengths[0] == 1 and not shares_single_rows):
        longer = lengths
    if not longer or not (samples := Counter(longer).most_common(1)[0][0]):
        raise ModelError(NO_SAMPLES)
    return samples


class Earlier:
    """What the batches so far have shown."""

    def __init__(self) -> None:
        self.by_sample: set[Path] = set()  # lists that had an item for each sample
        self._constants: dict[Path, tuple[Any, int]] = {}  # the last value, and the changes in a row

    def keeps_changing(self, path: Path, value: Any) -> bool:
        last, changes = self._constants.get(path, (value, 0))
        if changes < _CHANGES:
            changes = 0 if last == value else changes + 1
            self._constants[path] = value, changes
        return changes == _CHANGES


class Flattener:
    def __init__(self, samples: int, is_stacked: bool, earlier: Earlier) -> None:
        """The arrays of a batch that `is_stacked` are known to have a row for each sample."""
        self._samples, self._is_stacked, self._earlier = samples, is_stacked, earlier

    def leaves(self, item: Any, path: Path, doubt: Doubt = Doubt.NONE) -> Iterator[Leaf]:
        item = _normal(item)
        if isinstance(item, list) and len(item) == self._samples:
            if is_numbers(item) and _is_even(item):
                item = as_array(item, name_of(path))
            elif self._is_by_sample(item, path):
                yield from self._by_sample(item, path, is_list=True)
                return
            elif not self._is_stacked:  # as many fields as samples, or as many boxes in each sample
                doubt = Doubt.OPAQUE
        if is_array(item):
            yield self._array(as_array(item, name_of(path)), path, doubt)
        elif children := _children(item):
            for step, child in children.items():
                yield from self.leaves(child, (*path, step), doubt)
        else:
            yield self._constant(item, path)

    def _is_by_sample(self, items: list[Any], path: Path) -> bool:
        """Of a list that is as long as the batch."""
        if not all(map(self._has_rows, items)):
            self._earlier.by_sample.add(path)
            return True
        return not self._is_stacked and (self._samples == 1 or path in self._earlier.by_sample)

    def _has_rows(self, item: Any) -> bool:
        lengths = set(_lengths(item, self._is_stacked))
        return lengths == {self._samples} and (is_array(item) or self._is_stacked or self._samples > 1)

    def _array(self, array: np.ndarray, path: Path, doubt: Doubt) -> Leaf:
        has_rows = array.shape[:1] == (self._samples,)
        if not has_rows and array.shape[:1] not in ((), (1,)):
            doubt = max(doubt, Doubt.LENGTH)
        return Leaf(Spec(array.shape, array.dtype.name, False, has_rows, path, doubt=doubt), array)

    def _constant(self, item: Any, path: Path) -> Leaf:
        spec = Spec((), type(item).__name__, False, False, path, Kind.CONSTANT)
        if item is None or isinstance(item, bool | int | float | str | bytes):
            if self._earlier.keeps_changing(path, item):
                return Leaf(spec._replace(shape=(1, -1), dtype="uint8", kind=Kind.ENCODED), encode([item]))
            return Leaf(spec._replace(value=item), _NOTHING)
        if isinstance(item, Mapping | list | tuple):  # it is empty
            dtype = "dict" if isinstance(item, Mapping) else "list" if isinstance(item, list) else "tuple"
            return Leaf(spec._replace(dtype=dtype, value=()), _NOTHING)
        return Leaf(spec._replace(value=Held(item), doubt=Doubt.OPAQUE), _NOTHING)  # it may hold the samples' data

    def _by_sample(self, items: Sequence[Any], path: Path, is_list: bool = False) -> Iterator[Leaf]:
        """`items` are what each sample has at `path`, or with `is_list` the list there."""
        inner = (*path, Step(list, None)) if is_list else path
        children = [_children(item) or {} for item in items]
        if all(map(is_array, items)):
            yield _ragged([as_array(item, name_of(inner)) for item in items], inner)
        elif all(each.keys() == children[0].keys() for each in children) and _holds_arrays(items[0]):
            for step in children[0]:
                yield from self._by_sample([each[step] for each in children], (*inner, step))
        else:
            yield Leaf(Spec((len(items), -1), "uint8", False, True, path, Kind.ENCODED), encode(items))


def _is_even(numbers: Any) -> bool:
    try:
        np.shape(numbers)
    except ValueError:
        return False
    return True


def _holds_arrays(item: Any) -> bool:
    return any(is_array(child) or _holds_arrays(child) for child in (_children(item) or {}).values())


def _ragged(arrays: Sequence[np.ndarray], path: Path) -> Leaf:
    # An empty array has NumPy's default type and one dimension, unless its maker took care.
    filled = [array for array in arrays if array.size] or arrays
    if len(kinds := {f"{array.dtype.name} with {array.ndim} dimensions" for array in filled}) > 1:
        raise ModelError(f"{name_of(path)} holds arrays of {' and of '.join(sorted(kinds))}; make them alike")
    like, column = filled[0], np.empty(len(arrays), object)
    for index, array in enumerate(arrays):
        shape = array.shape if array.ndim == like.ndim else (0, *like.shape[1:])
        column[index] = array.astype(like.dtype, copy=False).reshape(shape)
    return Leaf(Spec(_ragged_shape(column), like.dtype.name, False, True, path, Kind.RAGGED), column)


def _ragged_shape(column: np.ndarray) -> tuple[int, ...]:
    """The items' first dimension is open, and so is any other in which they differ."""
    sizes = zip(*(array.shape for array in column))
    return len(column), *(each[0] if axis and len(set(each)) == 1 else -1 for axis, each in enumerate(sizes))
