"""The arrays of one update."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from autostrategy.backend.capture.specs import ARGS, KWARGS, LABELS, Doubt, Kind, Spec, Step, feed_order
from autostrategy.compiler.micro_batches import MicroBatch
from autostrategy.engine.arrays import as_array, is_array, is_numbers, placeholder
from autostrategy.engine.leaves import NO_SAMPLES, Earlier, Flattener, Path, count_samples, name_of
from autostrategy.errors import ModelError

__all__ = ["Batch", "as_array", "listed", "placeholder"]


def listed(given: Any, name: str) -> list[Any]:
    """The arguments that `given` stands for. Lists of numbers alone are one array."""
    if is_numbers(given) and not (isinstance(given, list | tuple) and all(map(is_array, given))):
        return [as_array(given, name)]
    return [] if given is None else list(given) if type(given) in (list, tuple) else [given]


@dataclass(frozen=True)
class Batch:
    """A name, an array and a spec for each leaf of its nest."""

    names: tuple[str, ...]
    arrays: tuple[np.ndarray, ...]
    specs: tuple[Spec, ...]
    is_whole: ClassVar[bool] = True  # the arrays hold every row that the specs count

    @classmethod
    def of(cls, inputs: Any, labels: Any = None) -> "Batch":
        """For a model and a loss that take their arguments by position."""
        return cls.calling(listed(inputs, "inputs"), {}, listed(labels, "labels"))

    @classmethod
    def calling(
        cls,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        labels: Sequence[Any],
        targets: Collection[Path] = (),
        is_stacked: bool = False,
        earlier: Earlier | None = None,
        fields: Path | None = None,
    ) -> "Batch":
        """For `model(*args, **kwargs)` and `loss(*outputs, *labels)`.

        Metrics get the `labels`, and what lies at the paths `targets`. The list at `fields` is the batch itself, so
        its items are not samples. `Flattener` explains the rest.
        """
        roots: dict[Path, Any] = {(ARGS, Step(list, index)): item for index, item in enumerate(args)}
        if fields is not None:
            whole = roots.pop(fields)
            roots |= {(*fields, Step(type(whole), index)): item for index, item in enumerate(whole)}
        roots |= {(KWARGS, Step(dict, key)): item for key, item in kwargs.items()}
        roots |= {(LABELS, Step(list, index)): item for index, item in enumerate(labels)}
        is_flat = not kwargs and not targets and fields is None and all(map(is_array, roots.values()))
        if is_flat:
            roots = {path: as_array(item, name_of(path)) for path, item in roots.items()}
        samples = count_samples(list(roots.values()), shares_single_rows=is_flat)
        flattener = Flattener(samples, is_stacked, earlier or Earlier())
        leaves = [leaf for path, item in roots.items() for leaf in flattener.leaves(item, path)]
        # With a second dimension as long as the batch, an array that goes with that one looks as if it had rows.
        may_coincide = not is_stacked and len(leaves) > 1 and any(samples in spec.shape[1:] for spec, _ in leaves)
        specs = (
            spec._replace(
                is_label=spec.path[0] == LABELS or any(spec.path[: len(path)] == path for path in targets),
                path=() if is_flat else spec.path,
                doubt=max(spec.doubt, Doubt.COINCIDENCE if may_coincide and spec.has_rows else Doubt.NONE),
            )
            for spec, _ in leaves
        )
        is_only = {ARGS: len(args) == 1, KWARGS: False, LABELS: len(labels) == 1}
        names = tuple(name_of(spec.path, is_only[spec.path[0]]) for spec, _ in leaves)
        return cls(names, tuple(array for _, array in leaves), tuple(specs))

    @classmethod
    def named(cls, inputs: dict[str, np.ndarray], labels: dict[str, np.ndarray], shared: Sequence[str] = ()) -> "Batch":
        """Arrays that are `shared`, scalars, and arrays of one row in a longer batch, go whole to every micro-batch."""
        arrays = inputs | labels
        lengths = {name: len(array) for name, array in arrays.items() if array.ndim and name not in shared}
        if not lengths or 0 in lengths.values():
            raise ModelError(NO_SAMPLES)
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

    @classmethod
    def blank(cls, names: Sequence[str], specs: Sequence[Spec]) -> "Batch":
        """Of zeros, with 1 for an open size."""
        arrays = []
        for spec in specs:
            array = placeholder(tuple(map(abs, spec.shape)), "uint8" if spec.kind is Kind.CONSTANT else spec.dtype)
            arrays.append(np.fromiter(array, object, len(array)) if spec.kind is Kind.RAGGED else array)
        return cls(tuple(names), (), tuple(specs)).holding(arrays)

    def holding(self, arrays: Sequence[np.ndarray]) -> "Batch":
        """The same nest around other arrays."""
        specs = (spec._replace(shape=_shape(spec, array)) for spec, array in zip(self.specs, arrays))
        return Batch(self.names, tuple(arrays), tuple(specs))

    def take(self, rows: Sequence[int] | np.ndarray) -> "Batch":
        return self.holding(self._at(np.asarray(rows, int)))

    @property
    def samples(self) -> int:
        return next(spec.shape[0] for spec in self.specs if spec.has_rows)

    @property
    def feeds(self) -> list[np.ndarray]:
        """The arrays that `feed_types(self.specs)` describes."""
        return _fed(self.specs, self.arrays)

    @property
    def labels(self) -> list[np.ndarray]:
        """What metrics get after the outputs."""
        found = zip(self.arrays, self.specs)
        return [array for array, spec in found if spec.is_label and spec.kind in (Kind.ARRAY, Kind.RAGGED)]

    def without_labels(self) -> "Batch":
        kept = [leaf for leaf in zip(self.names, self.arrays, self.specs) if is_input(leaf[2])]
        return type(self)(*map(tuple, zip(*kept)))

    def check_rows(self) -> None:
        lengths = {name: spec.shape[0] for name, spec in zip(self.names, self.specs) if spec.has_rows}
        if len(set(lengths.values())) > 1:
            found = ", ".join(f"{name} has {length}" for name, length in lengths.items())
            raise ModelError(
                f"the batch is split along the first dimension, but {found}; give each array one row per sample, "
                "or a first dimension of 1 if all samples share it"
            )

    def rows(self, first: int, micro_batch: MicroBatch) -> list[np.ndarray]:
        """The feeds of a micro-batch of the share that begins at row `first`. A stand-in repeats the first rows."""
        start, size = first + micro_batch.start, micro_batch.size
        arrays = self._at(slice(start, start + size) if micro_batch.real else np.arange(size) % self.samples)
        return _fed(self.specs, arrays)

    def examples(self, samples: int) -> list[np.ndarray]:
        """The feeds of so many samples."""
        return self.rows(0, MicroBatch(0, samples, False, (0, 0)))

    def _at(self, rows: Any) -> list[np.ndarray]:
        return [array[rows] if spec.has_rows else array for array, spec in zip(self.arrays, self.specs)]


def is_input(spec: Spec) -> bool:
    """Whether the model is given it to predict. Labels within an argument stay there."""
    return not spec.is_label or spec.path[:1] == (ARGS,)


def _shape(spec: Spec, array: np.ndarray) -> tuple[int, ...]:
    if spec.kind is Kind.RAGGED:
        return len(array), *spec.shape[1:]
    return (len(array), -1) if spec.kind is Kind.ENCODED else array.shape


def _fed(specs: Sequence[Spec], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    sized = [s._replace(shape=a.shape) if s.kind is Kind.RAGGED else s for s, a in zip(specs, arrays)]
    return [arrays[index] if sample is None else arrays[index][sample] for index, sample in feed_order(sized)]
