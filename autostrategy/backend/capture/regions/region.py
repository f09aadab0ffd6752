"""What tracing has recorded of a call that runs eagerly."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from autostrategy.backend.capture.activity import Activity
from autostrategy.backend.capture.experts.listed import ExpertList
from autostrategy.backend.capture.ladder import Cause, Ladder
from autostrategy.backend.capture.python_state import Place, PythonState
from autostrategy.backend.capture.regions.trees import Tree
from autostrategy.backend.state.weights import Weight
from autostrategy.graph.binding import bound
from autostrategy.graph.symbols import Binding

MOST_CALLS = 8  # of one layer by one region. A loop that calls it more often runs the rest eagerly.


class Layers(Protocol):
    """What a region needs of the model."""

    weights: dict[str, Weight]
    layers: dict[int, tuple[str, Any]]  # by identity, each with its path

    def weight_of(self, tensor: Any) -> Weight | None: ...

    def in_mode(self, mode: str) -> AbstractContextManager[None]: ...


class Input(NamedTuple):
    key: str  # a weight's name, or else a name by which later traces know the input
    is_weight: bool
    needs_gradient: bool


class Result(NamedTuple):
    key: str
    shape: tuple[int, ...]
    dtype: str
    has_gradient: bool


class Experts(NamedTuple):
    """Like layers that a region hands their rows all at once."""

    listed: ExpertList
    weights: list[list[str]]  # of each
    width: int  # of their results
    dtype: str


@dataclass(eq=False)
class Region:
    sites: tuple[str, ...]  # its own, and then those of the calls around it
    cause: Cause
    function: Callable[..., Any]
    model: Layers
    ladder: Ladder
    state: PythonState
    mode: str
    tracks_gradients: bool
    nested: Callable[[Any], bool]  # whether a layer that it calls is compiled
    parts: list["Part"] = field(default_factory=list)
    activity: Activity = field(default_factory=Activity)
    inherits: list[tuple[Place, Any]] = field(default_factory=list)  # what its callers have set, such as `self.inputs`
    is_stateful: bool = False  # it shares Python state with other calls
    has_own_backward: bool = False  # by a PyLayer or a hook
    examples: list[Any] = field(default_factory=list)  # of its arguments, until it is known whether it mixes samples

    @property
    def is_per_sample(self) -> bool:
        return self.ladder.per_sample.get(self.site, False)

    @property
    def is_nonlinear(self) -> bool:
        return self.has_own_backward and self.site in self.ladder.nonlinear

    @property
    def has_batch_norm(self) -> bool:
        return self.site in self.ladder.with_batch_norm

    @property
    def site(self) -> str:
        return self.sites[0]


@dataclass(eq=False)
class Part:
    """From the region's start, or the return of a compiled layer, to the next such layer or to the end.

    The first takes the call's arguments, its keywords and what the region inherits.
    Its op's operands follow `inputs`: the tensors of `takes`, then weights. Its results follow `results`: the tensors
    of `gives`, then the new values of the `written` inputs.
    """

    region: Region
    takes: Tree
    inputs: list[Input] = field(default_factory=list)
    gives: Tree | None = None
    results: list[Result] = field(default_factory=list)
    written: list[int] = field(default_factory=list)
    callee: Any = None  # the layer that gets `gives` as its arguments
    callee_tracks_gradients: bool = True
    # With these, `callee` is their list. The part runs on with zeros for their results, and gives each one's rows.
    # The next part takes the true results, and runs the call again from its start.
    experts: Experts | None = None
    fan_out: int = 1  # about how many of the experts each token goes to
    loose: list[tuple[Place, Any]] = field(default_factory=list)  # where weights are, outside the layers' tables
    idle: set[int] = field(default_factory=set)  # inputs that need a gradient, but got none in the trace
    flops: float = 0.0
    communicates: bool = False

    def with_sizes(self, binding: Binding) -> "Part":
        takes, gives, results = found = bound(given := (self.takes, self.gives, self.results), binding)
        return self if found is given else replace(self, takes=takes, gives=gives, results=results)

    def outline(self) -> Any:
        return self.region.sites, self.takes, self.inputs, self.gives, self.results, self.written, id(self.callee)

    def resized(
        self, twin: "Part", size: Callable[[int, int], int], shapes: Sequence[tuple[int, ...]]
    ) -> "Part | None":
        """For another number of samples. `size` gives an integer from this part's and its twin's."""
        if not (self.gives and twin.gives and self.takes.is_like(twin.takes) and self.gives.is_like(twin.gives)):
            return None
        takes, gives = (
            own._replace(numbers=tuple(map(size, own.numbers, other.numbers)))
            for own, other in ((self.takes, twin.takes), (self.gives, twin.gives))
        )
        results = [result._replace(shape=shape) for result, shape in zip(self.results, shapes)]
        return replace(self, takes=takes, gives=gives, results=results)
