"""Loops that the user writes: `prepare`, `dataloader` and `run`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle

from autostrategy.backend import modes, tensors
from autostrategy.backend.capture.programs import ProgramModel
from autostrategy.backend.capture.specs import Spec
from autostrategy.engine import script
from autostrategy.engine.autotune.choose import settle
from autostrategy.engine.batch import Batch, as_array, placeholder
from autostrategy.engine.data.batches import Batches
from autostrategy.engine.data.shares import Shares
from autostrategy.engine.data.source import source_of
from autostrategy.engine.paddle_compat.loader import Feed, Loader
from autostrategy.engine.runner import Logs, Runner, returned
from autostrategy.engine.signature import default_names, is_default_name
from autostrategy.engine.static import run_program
from autostrategy.errors import ModelError


def _declarations(given: Any, is_label: bool) -> list[tuple[str | None, Spec]]:
    items = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, paddle.static.InputSpec | paddle.pir.Value):
            raise ModelError(f"prepare was given a {type(item).__name__}; pass paddle.static.InputSpec objects")
    shapes = [tuple(-1 if size is None else size for size in item.shape) for item in items]
    return [(item.name, Spec(shape, tensors.dtype_name(item.dtype), is_label)) for item, shape in zip(items, shapes)]


class ManualLoop:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._session, self._signature = runner, runner.session, runner.signature
        self._awaits_stream = False  # a dataloader was made whose shapes show only with its first batch

    def prepare(self, inputs: Any, labels: Any, mode: str | None, init_parameters: bool) -> None:
        session, signature, mode = self._session, self._signature, self._signature.switch(mode)
        if isinstance(session.model, ProgramModel):
            return
        found = [*_declarations(inputs, False), *_declarations(labels, True)]
        if found:
            defaults = default_names([spec for _, spec in found])
            signature.declared = {name or default: spec for (name, spec), default in zip(found, defaults)}
        elif self._awaits_stream:
            return
        specs = [spec for _, spec in found] or signature.specs(mode)
        if any(spec.path for spec in specs):
            batch = signature.blank(mode)
        elif any(-1 in spec.shape for spec in specs):
            return
        else:
            batch = _batch({n: (placeholder(s.shape, s.dtype), s) for n, s in zip(signature.names(specs), specs)})
        batch = batch.without_labels() if mode == "predict" else batch
        if mode == "train" and not script.is_watched():
            settle(session, batch)
        with modes.eager():
            session.prepare(mode, batch, self._runner.needs_outputs(mode))
            if init_parameters:
                session.state()
        signature.record(mode, batch)

    def dataloader(
        self,
        dataset: Any,
        batch_size: int | None,
        collate_fn: Callable[..., Any] | None,
        steps: int | None,
        sample_split: int | None,
        mode: str | None,
        **options: Any,
    ) -> Loader:
        """`options` are those of `Loader`."""
        signature, mode = self._signature, self._signature.switch(mode)
        shares = Shares(self._session, batch_size)
        source = source_of(dataset, self._runner.binding(sample_split), shares.size, collate_fn)
        # A stream may give its first batch only once.
        self._awaits_stream = source.sampler is None or source.loader is not None
        if not self._awaits_stream and (first := Batches(source).first()):
            signature.record(mode, first)
        return Loader(self._session, shares, source, steps, lambda batch: signature.names(batch.specs), **options)

    def run(self, data: Any, feed: Mapping[str, Any] | None, fetch_list: Sequence[Any], mode: str | None) -> Logs:
        mode = self._signature.switch(mode)
        data = data[0] if isinstance(data, list | tuple) and len(data) == 1 else data
        for name, given in (("data", data), ("feed", feed)):
            if given is not None and not isinstance(given, Mapping):
                raise ModelError(
                    f"{name} is a {type(given).__name__}; pass an item of engine.dataloader(), or a dict of arrays"
                )
        arrays = {**(data or {}), **(feed or {})}
        if isinstance(self._session.model, ProgramModel):
            return self._run_program(mode, self._session.model.fetches["loss"], arrays, fetch_list)
        if not isinstance(data, Feed) and not self._signature.declared and not all(map(is_default_name, arrays)):
            batch = self._runner.batch(arrays)
        elif isinstance(data, Feed) and any(spec.path for spec in data.batch.specs):
            batch = data.edited(arrays)
        else:
            is_untouched = isinstance(data, Feed) and [*map(id, arrays.values())] == [*map(id, data.batch.arrays)]
            batch = data.batch if isinstance(data, Feed) and is_untouched else self._fed(mode, arrays, data)
        logs = self._runner.run(mode, batch)
        for item in fetch_list:
            logs["fetches"] |= self._fetched(item, logs)
        return logs

    def _fed(self, mode: str, arrays: Mapping[str, Any], data: Any) -> Batch:
        specs = dict(zip(data, data.batch.specs)) if isinstance(data, Feed) else self._signature.declared
        if not specs:
            counts = [
                max(sum(name.startswith(kind) for name in arrays), kind == "input") for kind in ("input", "label")
            ]
            blanks = [Spec((), "", is_label) for is_label in (False, True) for _ in range(counts[is_label])]
            specs = dict(zip(default_names(blanks), blanks))
        wanted = {name: spec for name, spec in specs.items() if not spec.is_label or mode != "predict"}
        if not wanted.keys() <= arrays.keys() <= specs.keys():
            raise ModelError(
                f"the feed has {list(arrays)}, but needs {list(wanted)}; other names are declared with "
                "prepare(inputs_spec, labels_spec)"
            )
        return _batch({name: (as_array(arrays[name], name), spec) for name, spec in wanted.items()})

    def _fetched(self, item: Any, logs: Logs) -> dict[str, Any]:
        model, known = self._session.model, logs["fetches"] | {name: logs[name] for name in {"loss"} & {*logs}}
        keys = {model.weights[name].param.name: name for name in model.keys.values()} | model.keys
        is_weight = any(item is weight.param for weight in model.weights.values())
        key = item.name if is_weight else item
        if isinstance(key, str) and key in known | keys:
            return {key: known[key] if key in known else returned(self._session, self._session.whole(keys[key]))}
        raise ModelError(
            f"fetch_list holds {repr(item) if isinstance(item, str) else 'a tensor'}, which is neither a parameter, "
            "its name nor a key of state_dict(); for any other tensor, call auto.fetch(tensor, name) in the "
            "model's forward"
        )

    def _run_program(self, mode: str, loss: Any, feed: Mapping[str, Any], fetch_list: Sequence[Any]) -> Logs:
        if mode != "train":
            raise ModelError(f"a static program can only be trained; for {mode} mode pass the model as a Layer")
        total, *values = run_program(self._session, feed, [loss, *fetch_list])
        names = (item if isinstance(item, str) else f"fetch{index}" for index, item in enumerate(fetch_list))
        return {"loss": float(total.item()), "fetches": dict(zip(names, values)), "batch_size": self._session.samples}


def _batch(arrays: Mapping[str, tuple[Any, Spec]]) -> Batch:
    """Numbers of another width, such as NumPy's default float64, get the declared type."""
    inputs: dict[str, Any] = {}
    labels: dict[str, Any] = {}
    for name, (array, spec) in arrays.items():
        if spec.dtype and spec.dtype != array.dtype.name and spec.dtype[0] == array.dtype.name[0] != "b":
            array = array.astype(spec.dtype)
        (labels if spec.is_label else inputs)[name] = array
    return Batch.named(inputs, labels)
