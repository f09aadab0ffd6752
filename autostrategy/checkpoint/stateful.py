"""What saving and loading need of a training session."""

from typing import Protocol

from autostrategy.backend.capture.model import Model
from autostrategy.backend.state.optimizers import Optimizer
from autostrategy.compiler.compiler import Compiler
from autostrategy.runtime.mesh_groups import MeshGroups
from autostrategy.runtime.state.sources import Source
from autostrategy.runtime.state.training_state import State


class Stateful(Protocol):
    model: Model
    optimizer: Optimizer | None

    @property
    def compiler(self) -> Compiler: ...

    @property
    def axes(self) -> MeshGroups: ...

    @property
    def source(self) -> Source:
        """The training state, wherever it is now."""

    @property
    def placed(self) -> State | None:
        """The same, once it is spread over the ranks."""

    def check_model_has_values(self) -> None: ...

    def catch_up(self) -> None:
        """Take over what the user has written to the model or the optimizer."""

    def restore(self, source: Source) -> None:
        """Go on from other state."""

    def note(self, text: str) -> None:
        """Tell the user, once."""
