"""What an engine knows of its batches: the current mode, and the names and shapes of their arrays."""

import re
from collections.abc import Sequence

from autostrategy.backend.capture.specs import LABELS, Spec, feed_order
from autostrategy.engine.batch import Batch, is_input
from autostrategy.errors import ModelError

_MODES = ("train", "eval", "predict")


def checked_mode(mode: str) -> str:
    if mode not in _MODES:
        raise ModelError(f"mode is {mode!r}; choose one of {', '.join(_MODES)}")
    return mode


def default_names(specs: Sequence[Spec]) -> list[str]:
    inputs = sum(not spec.is_label for spec in specs)
    return [f"input{index}" if index < inputs else f"label{index - inputs}" for index in range(len(specs))]


def is_default_name(name: object) -> bool:
    return bool(re.fullmatch(r"(input|label)\d+", str(name)))


def _names_by_key(specs: Sequence[Spec]) -> list[str]:
    """A leaf of a nest is called by its keys."""
    names: list[str] = []
    for spec in specs:
        root, first, *rest = spec.path
        keys = [step.key for step in (first, *rest) if step.key is not None]
        if isinstance(first.key, int):
            is_keyed = len(keys) > 1 and isinstance(keys[1], str)
            keys = keys[1:] if is_keyed else [f"{'label' if root == LABELS else 'input'}{first.key}", *keys[1:]]
        name = ".".join(map(str, keys))
        names.append(f"{name}.{len(names)}" if name in names else name)
    return names


class Signature:
    def __init__(self, mode: str) -> None:
        self.mode = mode
        self.declared: dict[str, Spec] = {}  # by `prepare`, with -1 for an open size
        self._seen: dict[str, tuple[Spec, ...]] = {}  # of each mode's last batch, the newest last

    def switch(self, mode: str | None) -> str:
        """Make `mode` the current one, if it is given. Returns the current one."""
        self.mode = checked_mode(mode or self.mode)
        return self.mode

    def record(self, mode: str, batch: Batch) -> None:
        self.mode = mode
        self._seen.pop(mode, None)
        self._seen[mode] = batch.specs

    def names(self, specs: Sequence[Spec]) -> list[str]:
        """What the arrays of a batch are called in feeds and in programs."""
        if any(spec.path for spec in specs):
            return _names_by_key(specs)
        declared = list(self.declared.items())[: len(specs)]
        if [spec.is_label for _, spec in declared] == [spec.is_label for spec in specs]:
            return [name for name, _ in declared]
        return default_names(specs)

    def feed_names(self, specs: Sequence[Spec]) -> list[str]:
        """Of the arrays in `feed_types(specs)`."""
        names = self.names(specs)
        return [names[index] if sample is None else f"{names[index]}.{sample}" for index, sample in feed_order(specs)]

    def specs(self, mode: str) -> tuple[Spec, ...]:
        """Those of the mode's last batch, or else the declared ones, or else those of the last batch of any mode."""
        for specs in (self._seen.get(checked_mode(mode)), self.declared.values(), *reversed(self._seen.values())):
            if specs:
                return tuple(spec for spec in specs if is_input(spec) or mode != "predict")
        raise ModelError(
            "the shapes of a batch are not known yet; call prepare(inputs_spec, labels_spec) or dataloader(...), "
            "or run a batch first"
        )

    def blank(self, mode: str) -> Batch:
        """A batch of the known shapes, with 1 for an open size."""
        specs = self.specs(mode)
        return Batch.blank(self.names(specs), specs)
