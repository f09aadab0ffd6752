"""The arrays of one update."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import paddle

from autostrategy import limits
from autostrategy.backend import tensors
from autostrategy.backend.capture.specs import Spec
from autostrategy.compiler.micro_batches import MicroBatch
from autostrategy.errors import ModelError
from autostrategy.graph.dtypes import ITEMSIZE


def as_array(item: Any, name: str) -> np.ndarray:
    if isinstance(item, paddle.static.InputSpec):  # shapes only: a view of one element
        shape = [1 if size is None or size < 0 else size for size in item.shape]
        return placeholder(shape, tensors.dtype_name(item.dtype))
    try:
        array = tensors.to_numpy(item) if isinstance(item, paddle.Tensor) else np.asarray(item)
    except ValueError as error:
        raise ModelError(f"{name} is not an array; pad its samples to one shape ({error})") from error
    if type(item) in (list, tuple, float) and array.dtype == np.float64:  # as paddle.to_tensor does
        array = array.astype(paddle.get_default_dtype())
    if array.dtype.name not in ITEMSIZE:
        raise ModelError(f"{name} holds {array.dtype.name}, not numbers of a type that Paddle has; convert it")
    return array


def placeholder(shape: Sequence[int], dtype: str) -> np.ndarray:
    """Zeros that take no memory."""
    limits.SAMPLES.check(shape[0] if len(shape) else 1, "the first dimension of a spec", error=ModelError)
    limits.ELEMENTS.check(math.prod(shape), "the shape of a spec", error=ModelError)
    return np.broadcast_to(np.zeros((), dtype), shape)


def _listed(arrays: Any, name: str) -> dict[str, np.ndarray]:
    if arrays is None:
        return {}
    if isinstance(arrays, list | tuple) and not any(isinstance(item, int | float | list) for item in arrays):
        return {f"{name}[{index}]": as_array(item, f"{name}[{index}]") for index, item in enumerate(arrays)}
    return {name: as_array(arrays, name)}


@dataclass(frozen=True)
class Batch:
    names: tuple[str, ...]
    arrays: tuple[np.ndarray, ...]
    specs: tuple[Spec, ...]
    is_whole: ClassVar[bool] = True  # the arrays hold every row that the specs count

    @classmethod
    def of(cls, inputs: Any, labels: Any = None) -> "Batch":
        return cls.named(_listed(inputs, "inputs"), _listed(labels, "labels"))

    @classmethod
    def named(cls, inputs: dict[str, np.ndarray], labels: dict[str, np.ndarray], shared: Sequence[str] = ()) -> "Batch":
        """Arrays that are `shared`, scalars, and arrays of one row in a longer batch, go whole to every micro-batch."""
        arrays = inputs | labels
        lengths = {name: len(array) for name, array in arrays.items() if array.ndim and name not in shared}
        if not lengths or 0 in lengths.values():
            raise ModelError("the batch has no samples; pass arrays whose first dimension counts them")
        longest = max(lengths.values())
        specs = (
            Spec(
                array.shape,
                array.dtype.name,
                name in labels,
                name in lengths and (len(array) > 1 or longest == 1),
            )
            for name, array in arrays.items()
        )
        return cls(tuple(arrays), tuple(arrays.values()), tuple(specs))

    @property
    def samples(self) -> int:
        return next(spec.shape[0] for spec in self.specs if spec.has_rows)

    @property
    def labels(self) -> list[np.ndarray]:
        return [array for array, spec in zip(self.arrays, self.specs) if spec.is_label]

    def without_labels(self) -> "Batch":
        inputs = sum(not spec.is_label for spec in self.specs)
        return type(self)(self.names[:inputs], self.arrays[:inputs], self.specs[:inputs])

    def check_rows(self) -> None:
        lengths = {name: spec.shape[0] for name, spec in zip(self.names, self.specs) if spec.has_rows}
        if len(set(lengths.values())) > 1:
            found = ", ".join(f"{name} has {length}" for name, length in lengths.items())
            raise ModelError(
                f"the batch is split along the first dimension, but {found}; give each array one row per sample, "
                "or a first dimension of 1 if all samples share it"
            )

    def rows(self, first: int, micro_batch: MicroBatch) -> list[np.ndarray]:
        """The arrays of a micro-batch of the share that begins at row `first`. A stand-in repeats the first rows."""
        start = first + micro_batch.start if micro_batch.real else 0
        if micro_batch.real:
            return [a[start : start + micro_batch.size] if s.has_rows else a for a, s in zip(self.arrays, self.specs)]
        chosen = np.arange(micro_batch.size) % self.samples
        return [array[chosen] if spec.has_rows else array for array, spec in zip(self.arrays, self.specs)]
