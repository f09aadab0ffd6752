"""A session's weights as ordinary files. Every rank makes the same calls, and holds one whole tensor at a time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from autostrategy.backend import modes, tensors
from autostrategy.checkpoint import background, frozen
from autostrategy.checkpoint.bases import refuse_to_replace
from autostrategy.checkpoint.collective_io import on_all, on_first
from autostrategy.checkpoint.plain.writing import Export, ExportOptions
from autostrategy.checkpoint.restored import undrawn
from autostrategy.checkpoint.stateful import Stateful
from autostrategy.runtime.stateful_pass import StatefulPass, hooks


def export_weights(session: Stateful, out: Path, options: ExportOptions) -> None:
    background.wait()
    session.catch_up()
    session.check_model_has_values()
    group, what, model = session.axes.group("world"), f"exporting to {out}", session.compiler.model
    described = {name: (weight.dtype, weight.shape) for name, weight in model.weights.items()}
    planned = Export(out, model.keys, described, frozen.trained(session).__contains__, options)
    on_first(group, what, lambda: refuse_to_replace(planned.replaced(), frozen.ledger_of(session).relied_on))

    def arrays() -> Iterator[np.ndarray]:
        for name in planned.names:
            array = tensors.to_numpy(source.whole(name))
            for hook in hooks(session.compiler, StatefulPass.shown):
                array = hook(name, array, source)
            yield array

    def write() -> None:
        gathered = arrays()
        try:
            if group.rank == 0:
                planned.write(gathered)
        finally:
            for _ in gathered:  # also after a full disk, as the other ranks wait in these gathers
                pass

    with modes.eager():
        source = session.source
        for name in undrawn(source, model):  # in the model's order, which decides their values
            source.whole(name)
        on_all(group, what, write)
