"""Deciding which part of a batch goes to which parameter of the model and of its loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autostrategy.backend.capture.calling import Caller
from autostrategy.backend.capture.model import Model
from autostrategy.backend.capture.parameters import Parameters
from autostrategy.backend.capture.pytree import leaves
from autostrategy.backend.capture.specs import ARGS, KWARGS, Step
from autostrategy.engine.arrays import is_array, is_numbers
from autostrategy.engine.batch import Batch, listed
from autostrategy.engine.leaves import Earlier
from autostrategy.errors import ModelError

_LABEL_KEYS = ("label", "labels")
_FIRST = (ARGS, Step(list, 0))
_WAY_OUT = "name the keys after its parameters, or pass compute_loss to auto.Engine"


class Binder:
    def __init__(self, model: Model, caller: Caller, note: Callable[[str], None]) -> None:
        self._model, self._caller, self._note = model, caller, note
        self._forward = Parameters(caller.model)
        self._loss = None if caller.loss is None else Parameters(caller.loss)
        self._orders: dict[frozenset[Any], tuple[Any, ...]] = {}  # of keys that were bound by position
        self._takes_tensor: bool | None = None
        self._earlier = Earlier()

    def given(self, inputs: Any, labels: Any = None) -> Batch:
        """From the arguments of `step`."""
        if self._caller.compute_loss is not None:
            return self._whole(inputs if labels is None else (inputs, labels), None, False)
        if isinstance(inputs, Mapping) and labels is None:
            return self._mapping(inputs, None, False, ())
        return self._sides(listed(inputs, "inputs"), listed(labels, "labels"), False, ())

    def collated(self, fields: Any, split: int | None, is_stacked: bool = False, samples: Sequence[Any] = ()) -> Batch:
        """From a dataset's `samples`. The first `split` fields are inputs; without it, they are (inputs, labels)."""
        if self._caller.compute_loss is not None:
            return self._whole(fields, split, is_stacked)
        if isinstance(fields, Mapping):
            return self._mapping(fields, split, is_stacked, samples)
        fields = list(fields) if isinstance(fields, list | tuple) else [fields]
        if split is None and len(fields) > 2:
            if self._loss is None and self._takes_one():
                return self._whole(fields, None, is_stacked)
            raise _too_many(len(fields))
        split = 1 if split is None else split
        return self._sides(_spread(fields[:split]), _spread(fields[split:]), is_stacked, samples)

    def _batch(self, args: Any, kwargs: Any, labels: Any, is_stacked: bool, **more: Any) -> Batch:
        return Batch.calling(args, kwargs, labels, is_stacked=is_stacked, earlier=self._earlier, **more)

    def _takes_one(self) -> bool:
        return self._forward.accept(1) and bool(self._forward.positional)

    def _whole(self, nest: Any, split: int | None, is_stacked: bool, labels: Sequence[Any] = ()) -> Batch:
        """As one argument. Metrics get the fields after `split`, or else those that are called labels."""
        if isinstance(nest, Mapping):
            keys = [key for key in nest if key in _LABEL_KEYS] if split is None else list(nest)[split:]
            targets = [(*_FIRST, Step(dict, key)) for key in keys if not labels]
            return self._batch([nest], {}, labels, is_stacked, targets=targets)
        if type(nest) not in (list, tuple):
            return self._batch([nest], {}, labels, is_stacked)
        if all(isinstance(item, Mapping) for item in nest) and len({tuple(item) for item in nest}) == 1 < len(nest):
            return self._batch([list(nest)], {}, labels, is_stacked)  # the samples themselves
        targets = [(*_FIRST, Step(type(nest), index)) for index in range(split or 1, len(nest)) if not labels]
        return self._batch([nest], {}, labels, is_stacked, targets=targets, fields=_FIRST)

    def _sides(self, inputs: list[Any], labels: list[Any], is_stacked: bool, samples: Sequence[Any]) -> Batch:
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            return self._inputs(inputs[0], labels, is_stacked, samples)
        labels = self._labels(labels, samples)
        if not self._forward.accept(len(inputs)):
            if self._forward.accept(len(leaves(inputs))) and all(map(is_array, leaves(inputs))):
                inputs = self._by_position(inputs, samples)
            elif len(inputs) > 1 and self._takes_one():
                return self._whole(inputs, None, is_stacked, labels)
        return self._batch(inputs, {}, labels, is_stacked)

    def _mapping(self, batch: Mapping[Any, Any], split: int | None, is_stacked: bool, samples: Sequence[Any]) -> Batch:
        """A mapping that holds the inputs and the labels."""
        forward, keys = self._forward, list(batch)
        named = [key for key in keys if key in forward.keywords]
        passes_on = not forward.positional and forward.takes_any_keyword
        if not named and not (passes_on and (self._loss is None or len(keys) > 2) and split is None):
            return self._unnamed(batch, split, is_stacked, samples)
        if split is not None:
            inputs = keys[:split]
        elif len(keys) == 2 and self._loss and not forward.accept(0, named) and named != keys[:1]:
            inputs = keys[:1]  # (inputs, labels), of which only the second happens to name a parameter
        else:
            inputs = self._input_keys(batch, named, passes_on)
        rest = {key: batch[key] for key in keys if key not in inputs}
        if self._loss is None and (unused := [str(k) for k in rest if k not in _LABEL_KEYS and is_array(rest[k])]):
            self._note(f"the model has no parameter for the batch's {', '.join(unused)}, which only metrics get")
        labels = self._label_values(rest, samples) if self._loss else [v for v in rest.values() if is_array(v)]
        return self._inputs({key: batch[key] for key in inputs}, labels, is_stacked, samples, is_named=passes_on)

    def _input_keys(self, batch: Mapping[Any, Any], named: list[Any], passes_on: bool) -> list[Any]:
        if self._loss is None:
            return list(batch) if self._forward.takes_any_keyword else named
        for_loss = [key for key in batch if key in _LABEL_KEYS and key not in self._forward.required]
        for_loss += [key for key in batch if key in self._loss.keywords[1:] and key not in named]
        is_open = passes_on or (self._forward.takes_any_keyword and for_loss)
        return [key for key in (batch if is_open else named) if key not in for_loss]

    def _unnamed(self, batch: Mapping[Any, Any], split: int | None, is_stacked: bool, samples: Sequence[Any]) -> Batch:
        """No key names a parameter."""
        values = list(batch.values())
        fits = split is not None or len(values) <= 2
        inputs, labels = _spread(values[: split or 1]), _spread(values[split or 1 :])
        if self._takes_one() and not (fits and self._takes_tensors(inputs)):
            if self._loss is None:
                return self._whole(batch, split, is_stacked)
            return self._whole(batch, None, is_stacked, labels if split is not None and labels else [batch])
        if not fits:
            raise _too_many(len(values))
        self._check_order(batch, samples)
        return self._sides(inputs, labels, is_stacked, samples)

    def _inputs(
        self, inputs: Mapping[Any, Any], labels: list[Any], is_stacked: bool, samples: Any, is_named: bool = False
    ) -> Batch:
        """A mapping of inputs alone."""
        forward, keys = self._forward, list(inputs)
        named = [key for key in forward.keywords if key in inputs]
        is_named = is_named or bool(named) or (not forward.positional and not forward.takes_any_count)
        if not is_named and self._takes_one() and not self._takes_tensors(leaves(inputs)):
            return self._whole(inputs, None, is_stacked, labels)
        labels = self._labels(labels, samples)
        if is_named and all(isinstance(key, str) for key in keys) and forward.accept(0, keys):
            # Handing over a list of strings would read it, on the host.
            others = sorted({*keys} - {*named})
            others = [key for key in others if is_array(inputs[key]) or not forward.ignores_other_keywords]
            kwargs = {key: inputs[key] for key in (*named, *others)}
            targets = [(KWARGS, Step(dict, key)) for key in keys if key in _LABEL_KEYS and key not in forward.required]
            return self._batch([], kwargs, labels, is_stacked, targets=targets if self._loss is None else ())
        in_place = all(key not in named or forward.positional[at : at + 1] == [key] for at, key in enumerate(keys))
        if not in_place or not forward.accept(len(leaves(inputs))):
            raise ModelError(
                f"the batch gives the model {', '.join(map(str, keys)) or 'nothing'}, but it takes "
                f"{', '.join(forward.keywords) or 'no keyword'}; {_WAY_OUT}"
            )
        return self._batch(self._by_position(inputs, samples), {}, labels, is_stacked)

    def _takes_tensors(self, inputs: Sequence[Any]) -> bool:
        """Whether a model that could take a mapping whole wants its arrays. Only calling it tells."""
        if not (all(map(is_array, inputs)) and self._forward.accept(len(inputs))):
            return False
        if self._takes_tensor is None:
            try:
                self._model.trace("predict", Batch.of(inputs).specs)
                self._takes_tensor = True
            except ModelError:
                self._takes_tensor = False
        return self._takes_tensor

    def _labels(self, labels: list[Any], samples: Sequence[Any]) -> list[Any]:
        if len(labels) == 1 and isinstance(labels[0], Mapping):
            keys = list(labels[0])
            if self._loss and len(keys) > 1 and not self._loss.accept(1 + len(keys)) and self._loss.accept(2):
                return labels
            return self._label_values(labels[0], samples)
        is_ragged = len({tuple(item.shape[:1]) for item in labels if hasattr(item, "shape")}) > 1
        if is_ragged and self._loss and not self._loss.accept(1 + len(labels)) and self._loss.accept(2):
            return [labels]  # an item for each sample
        return labels

    def _label_values(self, labels: Mapping[Any, Any], samples: Sequence[Any]) -> list[Any]:
        """In the order of the loss's parameters if the keys name them."""
        parameters = self._loss.positional[1:] if self._loss else []
        named = [name for name in parameters if name in labels]
        kept = {key: item for key, item in labels.items() if any(map(is_array, leaves(item))) or is_numbers(item)}
        if named and (len(named) >= len(kept) or not (self._loss and self._loss.accept(1 + len(kept)))):
            return [labels[name] for name in named]
        if called := [key for key in kept if key in _LABEL_KEYS and self._loss and self._loss.accept(2)]:
            kept = kept if self._loss and self._loss.accept(1 + len(kept)) else {called[0]: kept[called[0]]}
        self._check_order(kept, samples)
        return _spread(list(kept.values()))

    def _by_position(self, nest: Any, samples: Sequence[Any]) -> list[Any]:
        for mapping in _mappings(nest):
            self._check_order(mapping, samples)
        return leaves(nest)

    def _check_order(self, mapping: Mapping[Any, Any], samples: Sequence[Any]) -> None:
        keys = frozenset(mapping)
        first = self._orders.setdefault(keys, tuple(mapping))
        for each in (mapping, *_mappings(list(samples) if len(keys) > 1 else [])):
            if each.keys() >= keys and (order := tuple(key for key in each if key in keys)) != first:
                raise ModelError(
                    f"the keys {', '.join(map(str, first))} name no parameters, so they are passed by position, but "
                    f"they also come as {', '.join(map(str, order))}; keep them in one order, {_WAY_OUT}"
                )


def by_position(collated: Any, split: int | None) -> Batch:
    """For a static program, which has no parameters to go by."""
    fields = list(collated.values()) if isinstance(collated, Mapping) else collated
    fields = list(fields) if isinstance(fields, list | tuple) else [fields]
    if split is None and len(fields) > 2:
        raise _too_many(len(fields))
    return Batch.of(leaves(fields[: split or 1]), leaves(fields[split or 1 :]))


def _mappings(nest: Any) -> list[Mapping[Any, Any]]:
    if isinstance(nest, Mapping):
        return [nest, *_mappings(list(nest.values()))]
    items = nest if isinstance(nest, list | tuple) else ()
    return [found for item in items if not isinstance(item, int | float) for found in _mappings(item)]


def _spread(fields: list[Any]) -> list[Any]:
    """Lists of arrays that have one length are passed one by one."""
    found = leaves(fields)
    if len(fields) == 1 and isinstance(fields[0], Mapping):
        return fields
    if found and all(isinstance(item, int | float) for item in found):
        return listed(fields[0] if len(fields) == 1 and isinstance(fields[0], list) else found, "a field")
    is_even = all(map(is_array, found)) and len({tuple(item.shape[:1]) for item in found} - {(), (1,)}) <= 1
    return found if is_even and not _mappings(fields) else fields


def _too_many(count: int) -> ModelError:
    return ModelError(
        f"a sample has {count} fields; say how many of them are inputs with the sample_split argument, as in "
        "train_sample_split=2, or pass compute_loss to auto.Engine"
    )
