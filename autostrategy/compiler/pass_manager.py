"""What a pass is, how passes are found, and the order in which they run."""

import difflib
import graphlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from importlib.metadata import entry_points
from typing import Any, ClassVar, TypeVar

import numpy as np

from autostrategy.backend.capture.model import Model
from autostrategy.backend.state.optimizers import Optimizer
from autostrategy.compiler.batch.division import Division
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.errors import StrategyError
from autostrategy.graph import Graph, Mesh, Value, Variable
from autostrategy.graph.analysis import dce
from autostrategy.graph.check import PHASES, Checked, check
from autostrategy.graph.seeds import seeded
from autostrategy.strategy import Strategy
from autostrategy.strategy.tree import nested

SEEDS = "seeds"  # the capability that every random op has a seed
_REGISTER = "register yours with auto.register_pass before the first batch, or install the package that has it"

T = TypeVar("T")


@dataclass
class Context:
    """What a pass may know besides its graph and its own settings."""

    mesh: Mesh = field(default_factory=Mesh)
    device: str = "cpu"
    optimizer: Optimizer | None = None
    division: Division | None = None  # unset where the batch is not divided
    note: Callable[[str], None] = print  # tells the user, once
    where: Callable[[str], str] = str  # a strategy field's name, after its file and line
    decisions: dict[str, Any] = field(default_factory=dict)
    running: str = ""
    model: Model | None = None
    stepped: frozenset[str] = frozenset()  # the weights that have been updated
    expert_rank: int = 0  # this rank's index along ep

    def own(self, name: str, shape: Sequence[int], dtype: str, initial: Callable[[], np.ndarray]) -> Variable:
        """State of the pass's own, which checkpoints keep. Ops can read it once it is among the graph's variables.

        It is whole on every rank, as `state.value(name)`, unless the variable is made a weight.
        """
        if self.model is not None:
            self.model.own(name, shape, dtype, initial)
        return Variable(Value(tuple(shape), dtype))

    def no_effect(self, field: str, reason: str) -> None:
        self.note(f"{self.where(field)} has no effect: {reason}")

    def rewriter(self, graph: Graph) -> Rewriter:
        return Rewriter(graph, self.running)

    def decide(self, question: str, answer: Callable[[], T]) -> T:
        """The answer that was given for the first graph.

        Other batch shapes, and evaluation, get graphs of their own but share the weights, so all that places
        weights or orders collectives must be settled once.
        """
        if question not in self.decisions:
            self.decisions[question] = answer()
        return self.decisions[question]


class Pass:
    """A pure function from a graph to a graph."""

    name: ClassVar[str] = ""
    phase: ClassVar[str] = "numerics"
    requires: ClassVar[tuple[str, ...]] = ()  # capabilities that an earlier pass must provide
    provides: ClassVar[tuple[str, ...]] = ()
    after: ClassVar[tuple[str, ...]] = ()  # capabilities whose providers, if there are any, run first
    sections: ClassVar[tuple[str, ...]] = ()  # the parts of the strategy that it implements
    fusion: ClassVar[bool] = False  # on when fused_passes is enabled with an empty list
    aliases: ClassVar[tuple[str, ...]] = ()  # other names for it in fused_passes_list

    # Whether its ops hold sizes only in their shapes, constants and attributes, so that those may be symbolic.
    takes_symbols: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.takes_symbols = vars(cls).get("takes_symbols", _is_built_in(cls))

    def __init__(self, *configs: Any, **attrs: Any) -> None:
        """`configs` follow `sections`; `attrs` come from `new_pass`."""
        self.configs, self.attrs = configs, attrs
        self.config: Any = configs[0] if configs else None

    def enabled(self, mesh: Mesh) -> bool:
        """Whether it runs without being named in passes or fused_passes_list."""
        return bool(getattr(self.config, "enable", False))

    def apply(self, graph: Graph, context: Context) -> Graph:
        raise NotImplementedError(f"{type(self).__name__} must define apply(graph, context)")

    def adopt(self, model: Model, context: Context) -> None:
        """Before the first graph is traced, and before a checkpoint is matched with the model."""

    def exported(self, graph: Graph, context: Context, metadata: dict[str, Any]) -> Graph:
        """What it leaves in the forward graph of a compressed export. `metadata` holds the passes' records."""
        return graph


_registered: dict[str, type[Pass]] = {}


def register_pass(name: str) -> Callable[[type[T]], type[T]]:
    """Class decorator that makes a pass known to `new_pass` and to a strategy's `passes`."""

    def register(cls: Any) -> Any:
        if not (isinstance(cls, type) and issubclass(cls, Pass)):
            raise TypeError(f"pass {name!r} must be a subclass of auto.Pass")
        if cls.phase not in PHASES:
            raise StrategyError(f"pass {name!r} has phase {cls.phase!r}; choose one of {', '.join(PHASES)}")
        taken = _registered.get(name, cls)
        if (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
            raise StrategyError(f"{taken.__module__} has a pass named {name!r} already; choose another name")
        cls.name = name
        _registered[name] = cls
        return cls

    if not _loading:
        _load_entry_points()
    return register


_loading: list[bool] = []


@cache
def _load_entry_points() -> None:
    """An entry point names a Pass class, or a module that registers some."""
    _loading.append(True)
    for point in sorted(entry_points(group="autostrategy.passes"), key=lambda point: point.name):
        loaded = point.load()
        if isinstance(loaded, type):
            register_pass(loaded.__dict__.get("name") or point.name)(loaded)


def known_passes() -> dict[str, type[Pass]]:
    _load_entry_points()
    return dict(sorted(_registered.items()))


def _is_built_in(cls: type[Pass]) -> bool:
    return cls.__module__.partition(".")[0] in ("autostrategy", "autostrategy_passes")


def _named(name: str, place: str, own: bool = False) -> list[type[Pass]]:
    known = known_passes()
    found = [cls for cls in known.values() if name in (cls.name, *cls.aliases)]
    if not found:
        offered = [cls for cls in known.values() if not (own and _is_built_in(cls))]
        names = sorted({each for cls in offered for each in (cls.name, *cls.aliases)})
        near = difflib.get_close_matches(name, names, 1)
        fusions = ", ".join(cls.name for cls in known.values() if cls.fusion)
        advice = f'did you mean "{near[0]}"?' if near else _REGISTER if own else f"the fusions are {fusions}"
        raise StrategyError(f"{place}: no pass is named {name!r}; {advice}")
    return found


def _configured(cls: type[Pass], strategy: Strategy, attrs: Mapping[str, Any]) -> Pass:
    return cls(*(reduce(getattr, section.split("."), strategy) for section in cls.sections), **attrs)


def new_pass(name: str, pass_attrs: Mapping[str, Any] | None = None) -> Pass:
    """A registered pass. For one that implements a strategy section, `pass_attrs` are that section's fields."""
    cls, attrs = _named(name, "new_pass")[0], dict(pass_attrs or {})
    if not cls.sections:
        return cls(**attrs)
    return _configured(cls, Strategy(nested({cls.sections[0]: attrs})), {})


def _own_passes(strategy: Strategy) -> list[type[Pass]]:
    place = strategy.where("passes")
    own = list(dict.fromkeys(cls for name in strategy.passes for cls in _named(name, place, own=True)))
    for cls in filter(_is_built_in, own):
        switch = "fused_passes" if cls.fusion else cls.sections[0] if cls.sections else None
        advice = f"turn it on under {switch}" if switch else "it runs whenever it is needed"
        raise StrategyError(f"{place}: {cls.name} is built in, and this list is for your own; remove it, and {advice}")
    return own


def fusion_notes(strategy: Strategy) -> Iterator[str]:
    """A list of fusions replaces the default ones, which is seldom meant if it names none of them."""
    fused, place = strategy.fused_passes, strategy.where("fused_passes.fused_passes_list")
    named = [cls for name in fused.fused_passes_list for cls in _named(name, place)]
    if fused.enable and named and not any(map(_is_built_in, named)):
        yield f"{place} names only your own passes, so the built-in fusions are off; to keep them, use the field passes"


def passes_for(strategy: Strategy, mesh: Mesh, given: Sequence[Pass] = ()) -> list[Pass]:
    """Those that the strategy turns on, those that it lists, and the `given` ones, which stand for their names."""
    own, instances = _own_passes(strategy), set(map(type, given))
    fused, place = strategy.fused_passes, strategy.where("fused_passes.fused_passes_list")
    named = {cls for name in fused.fused_passes_list for cls in _named(name, place)}
    chosen = []
    for cls in known_passes().values():
        instance = _configured(cls, strategy, {})
        fuses = fused.enable and (cls in named if named else cls.fusion)
        if cls not in own and (fuses or instance.enabled(mesh)):
            chosen.append(instance)
    return [*chosen, *(_configured(cls, strategy, {}) for cls in own if cls not in instances), *given]


class PassManager:
    """Runs passes by phase, and within a phase by what they require and provide."""

    def __init__(self, passes: Iterable[Pass]) -> None:
        given = list(passes)
        for item in given:
            if not isinstance(item, Pass) or item.phase not in PHASES:
                raise StrategyError(f"{item!r} is not an auto.Pass with a phase among {', '.join(PHASES)}")
        self.passes = [item for phase in PHASES for item in _ordered([p for p in given if p.phase == phase])]
        provided: set[str] = set()
        for item in self.passes:
            if missing := set(item.requires) - provided:
                raise StrategyError(
                    f"pass {_name(item)!r} requires {', '.join(sorted(missing))}, which no pass provides by "
                    f"the {item.phase} phase; enable one that does, or give it a later phase"
                )
            provided.update(item.provides)

    @property
    def names(self) -> list[str]:
        return [_name(item) for item in self.passes]

    def steps(self, graph: Graph, context: Context) -> Iterator[tuple[str, Graph]]:
        """Each pass's name, and the graph after it."""
        seeder = max((index for index, item in enumerate(self.passes) if SEEDS in item.provides), default=0)
        for index, item in enumerate(self.passes):
            context.running = _name(item)
            result = item.apply(graph, context)
            if not isinstance(result, Graph):
                raise TypeError(f"pass {context.running!r} returned {result!r}; apply must return a graph")
            if result is not graph:
                result = seeded(result) if index >= seeder else result
                check(Checked(result, context.running, context.mesh, seeded=index >= seeder), item.phase)
                graph = dce(result)
            yield context.running, graph

    def apply(self, graph: Graph, context: Context | None = None) -> Graph:
        return [graph, *(result for _, result in self.steps(graph, context or Context()))][-1]


def _name(item: Pass) -> str:
    return item.name or type(item).__name__


def _ordered(passes: Sequence[Pass]) -> list[Pass]:
    sorter: graphlib.TopologicalSorter[Pass] = graphlib.TopologicalSorter()
    for item in passes:
        sorter.add(item)
    for item in passes:
        wanted = {*item.requires, *item.after}
        sorter.add(item, *(other for other in passes if other is not item and wanted & set(other.provides)))
    try:
        return list(sorter.static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(map(_name, error.args[1]))
        raise StrategyError(f"passes require each other: {cycle}; drop one of the requirements") from None
