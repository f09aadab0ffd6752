"""Loops that the user writes: `prepare`, `dataloader` and `run`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle

from autostrategy.backend import modes, tensors
from autostrategy.backend.capture.model import Spec
from autostrategy.engine.batch import Batch, as_array, placeholder
from autostrategy.engine.data.batches import Batches
from autostrategy.engine.data.shares import Shares
from autostrategy.engine.data.source import source_of
from autostrategy.engine.fit.evaluation import Logs
from autostrategy.engine.paddle_compat.loader import Feed, Loader
from autostrategy.engine.runner import Running, default_names
from autostrategy.engine.session import Session
from autostrategy.engine.static import Trainer
from autostrategy.errors import ModelError


def _declarations(given: Any, is_label: bool) -> list[tuple[str | None, Spec]]:
    items = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, paddle.static.InputSpec | paddle.pir.Value):
            raise ModelError(f"prepare was given a {type(item).__name__}; pass paddle.static.InputSpec objects")
    shapes = [tuple(-1 if size is None else size for size in item.shape) for item in items]
    return [(item.name, Spec(shape, tensors.dtype_name(item.dtype), is_label)) for item, shape in zip(items, shapes)]


class Manual(Running):
    _loss: Any
    _trainer: Trainer | None = None  # where the loss is a value of a static program, and there is no model
    _awaits_stream = False  # a dataloader was made whose shapes show only with its first batch

    def prepare(
        self,
        inputs_spec: Any = None,
        labels_spec: Any = None,
        inputs: Any = None,
        labels: Any = None,
        main_program: Any = None,
        startup_program: Any = None,
        mode: str | None = None,
        init_parameters: bool = True,
    ) -> None:
        """Name the arrays that `run` is fed, and compile for them now if their shapes are fixed.

        The programs need not be given: they are found from the model's parameters or from the loss.
        """
        self.to_mode(mode or self._mode)
        if self._trainer is not None:
            return
        found = [*_declarations(inputs_spec or inputs, False), *_declarations(labels_spec or labels, True)]
        if found:
            defaults = default_names([spec for _, spec in found])
            self._declared = {name or default: spec for (name, spec), default in zip(found, defaults)}
        elif self._awaits_stream:
            return
        specs = [spec for _, spec in found] or self._known_specs()
        if any(-1 in spec.shape for spec in specs):
            return
        batch = _batch({name: (placeholder(s.shape, s.dtype), s) for name, s in zip(self._names(specs), specs)})
        batch = batch.without_labels() if self._mode == "predict" else batch
        with modes.eager():
            if self._mode == "train" and not Session.watcher:
                self._session.settle(batch)
            self._session.prepare(self._mode, batch, outputs=bool(self._metrics) or self._mode == "predict")
            if init_parameters:
                self._session.state()
        self._saw(self._mode, batch)

    def _known_specs(self) -> Sequence[Spec]:
        for specs in (self._specs.get(self._mode), tuple(self._declared.values()), *reversed(self._specs.values())):
            if specs:
                return specs
        raise ModelError(
            "the shapes of a batch are not known yet; call prepare(inputs_spec, labels_spec) or dataloader(...), "
            "or run a batch first"
        )

    def dataloader(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool = False,
        drop_last: bool = True,
        collate_fn: Callable[..., Any] | None = None,
        num_workers: int = 0,
        use_buffer_reader: bool = True,
        use_shared_memory: bool = True,
        timeout: int = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        epochs: int = 1,
        steps_per_epoch: int | None = None,
        sample_split: int | None = 1,
        mode: str | None = None,
        places: Any = None,
    ) -> Loader:
        """Global batches for `run`. As in Paddle, each iteration over it is one epoch."""
        self.to_mode(mode or self._mode)
        if epochs != 1 or places is not None:
            self._session.note("dataloader's epochs and places have no effect; iterate over it once for each epoch")
        shares = Shares(self._session, batch_size)
        source = source_of(dataset, sample_split, shares.size, collate_fn)
        # A stream may give its first batch only once.
        self._awaits_stream = source.sampler is None or source.loader is not None
        if not self._awaits_stream and (first := Batches(source).first()):
            self._saw(self._mode, first)
        return Loader(
            self._session,
            shares,
            source,
            steps_per_epoch,
            lambda batch: self._names(batch.specs),
            shuffle,
            drop_last,
            num_workers=num_workers,
            use_buffer_reader=use_buffer_reader,
            use_shared_memory=use_shared_memory,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
        )

    def run(
        self,
        data: Any = None,
        feed: Mapping[str, Any] | None = None,
        fetch_list: Sequence[Any] | None = None,
        mode: str | None = None,
    ) -> Logs:
        """One global batch, with an update in train mode. Returns its logs. The caller ticks the schedule."""
        self.to_mode(mode or self._mode)
        data = data[0] if isinstance(data, list | tuple) and len(data) == 1 else data
        for name, given in (("data", data), ("feed", feed)):
            if given is not None and not isinstance(given, Mapping):
                raise ModelError(
                    f"{name} is a {type(given).__name__}; pass an item of engine.dataloader(), or a dict of arrays"
                )
        arrays = {**(data or {}), **(feed or {})}
        if self._trainer is not None:
            return self._run_program(self._trainer, arrays, fetch_list or ())
        is_untouched = isinstance(data, Feed) and [*map(id, arrays.values())] == [*map(id, data.batch.arrays)]
        logs = self._run(self._mode, data.batch if is_untouched else self._fed(arrays, data))
        for item in fetch_list or ():
            logs["fetches"] |= self._fetched(item, logs)
        return logs

    def _fed(self, arrays: Mapping[str, Any], data: Any) -> Batch:
        specs = dict(zip(data, data.batch.specs)) if isinstance(data, Feed) else self._declared
        if not specs:
            counts = [
                max(sum(name.startswith(kind) for name in arrays), kind == "input") for kind in ("input", "label")
            ]
            blanks = [Spec((), "", is_label) for is_label in (False, True) for _ in range(counts[is_label])]
            specs = dict(zip(default_names(blanks), blanks))
        wanted = {name: spec for name, spec in specs.items() if not spec.is_label or self._mode != "predict"}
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
            return {key: known[key] if key in known else self._returned(self._session.whole(keys[key]))}
        raise ModelError(
            f"fetch_list holds {repr(item) if isinstance(item, str) else 'a tensor'}, which is neither a parameter, "
            "its name nor a key of state_dict(); for any other tensor, call auto.fetch(tensor, name) in the "
            "model's forward"
        )

    def _run_program(self, trainer: Trainer, feed: Mapping[str, Any], fetch_list: Sequence[Any]) -> Logs:
        if self._mode != "train":
            raise ModelError(f"a static program can only be trained; for {self._mode} mode pass the model as a Layer")
        loss, *values = trainer.run(feed, [self._loss, *fetch_list])
        names = (item if isinstance(item, str) else f"fetch{index}" for index, item in enumerate(fetch_list))
        return {"loss": float(loss.item()), "fetches": dict(zip(names, values)), "batch_size": self._session.samples}


def _batch(arrays: Mapping[str, tuple[Any, Spec]]) -> Batch:
    """Numbers of another width, such as NumPy's default float64, get the declared type."""
    inputs: dict[str, Any] = {}
    labels: dict[str, Any] = {}
    for name, (array, spec) in arrays.items():
        if spec.dtype and spec.dtype != array.dtype.name and spec.dtype[0] == array.dtype.name[0] != "b":
            array = array.astype(spec.dtype)
        (labels if spec.is_label else inputs)[name] = array
    return Batch.named(inputs, labels)
