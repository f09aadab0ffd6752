"""Saving and loading, for both entrances."""

import os
from pathlib import Path
from typing import Any

from autostrategy.backend import inference, modes
from autostrategy.backend.capture.programs import ProgramModel
from autostrategy.checkpoint.load import load, opened
from autostrategy.checkpoint.save import save
from autostrategy.engine import export
from autostrategy.engine.session import Session
from autostrategy.errors import CheckpointError
from autostrategy.graph import Graph


def as_path(path: Any, argument: str = "path") -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise CheckpointError(f"{argument} is {path!r}; pass a name such as 'output/model'")
    return Path(path).expanduser()


class Saving:
    _session: Session

    @property
    def updates(self) -> int:
        """The updates so far, those before a loaded checkpoint too. Every rank must ask."""
        with modes.eager():
            return self._session.source.counters.updates

    def save(self, path: str | os.PathLike[str], training: bool = True) -> None:
        """Write a checkpoint into the folder `path`. Every rank must call it.

        With `training=False`, write the inference model `path`.json and `path`.pdiparams instead.
        """
        if training:
            save(self._session, as_path(path), self._position())
        else:
            prefix = as_path(path)
            export.export(self._session, *self._inference_graph(), prefix)

    def load(self, path: str | os.PathLike[str], strict: bool = True, load_optimizer: bool = True) -> None:
        """Go on from a checkpoint of any layout, or from the newest in fit's `save_dir`. Every rank must call it."""
        load(self._session, opened(self._session, as_path(path)), strict, load_optimizer)

    def _position(self) -> dict[str, Any]:
        """What the manifest says of the place in the data."""
        return {}

    def _inference_graph(self) -> tuple[Graph, list[str]]:
        """The forward graph, and the name of each array of a batch."""
        assert isinstance(self._session.model, ProgramModel)
        return inference.fetched_graph(self._session.model)
