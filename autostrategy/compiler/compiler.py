"""Tracing a model and running the strategy's passes: for a batch's shapes, and for symbolic ones once they vary."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from autostrategy.backend.capture.breaks import NotGeneric, words_of
from autostrategy.backend.capture.calling import WRITE
from autostrategy.backend.capture.ladder import View
from autostrategy.backend.capture.model import Model
from autostrategy.backend.capture.sizes.tracking import followed, is_following
from autostrategy.backend.capture.specs import Spec
from autostrategy.backend.state.optimizers import Optimizer
from autostrategy.compiler import trained as trained_weights
from autostrategy.compiler.batch.denominators import with_denominators
from autostrategy.compiler.batch.divider import Divider
from autostrategy.compiler.generic_plans import GenericPlans
from autostrategy.compiler.micro_batches import BatchSplit, MicroBatch, underfilled
from autostrategy.compiler.pass_manager import Context, Pass, PassManager, passes_for
from autostrategy.compiler.plan import Plan
from autostrategy.compiler.plan_cache import PlanCache, fits
from autostrategy.compiler.request import Request
from autostrategy.compiler.settings import audit, mesh_for
from autostrategy.errors import ModelError, raise_interrupt
from autostrategy.graph import Graph
from autostrategy.graph.analysis import dce
from autostrategy.graph.ir import STORE
from autostrategy.graph.mesh import EXPERT
from autostrategy.graph.primitives.batch import POST
from autostrategy.graph.primitives.python import CONDITIONAL, regions_of
from autostrategy.graph.symbols import Binding
from autostrategy.strategy import Strategy
from autostrategy.utils.garbage_collection import collector_paused

_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11}


class Compiler:
    """Needs shapes only: it starts no process and allocates no weights, for any world size."""

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer | None,
        strategy: Strategy,
        world_size: int,
        device: str,
        note: Callable[[str], None],
        passes: Sequence[Pass] = (),
        traces: dict[Hashable, Graph] | None = None,
        rank: int = 0,
    ) -> None:
        """Compilers of one model share their `traces`, as tracing takes longer than all passes.

        The graphs of all ranks are alike, but each names the experts of its own `rank`.
        """
        strategy.check()
        self._traces = traces
        self.model, self.optimizer, self.strategy = model, optimizer, strategy
        self.mesh = mesh_for(strategy, world_size)
        for text in (*strategy.notes, *audit(strategy, self.mesh)):
            note(text)
        self.batch_split = BatchSplit.of(strategy, strategy.pipeline.enable or self.mesh.pp > 1)
        self.manager = PassManager(passes_for(strategy, self.mesh, passes))
        self.context = Context(self.mesh, device, optimizer, note=note, where=strategy.where, model=model)
        self.context.expert_rank = self.mesh.index(rank, EXPERT)
        for item in self.manager.passes:
            item.adopt(model, self.context)
        # The graph whose placement of the weights all plans share. It changes with what is trained.
        self.layout: Graph | None = None
        self.on_trace: Callable[[Graph], None] = lambda graph: None  # sees each graph before the passes do
        self.stepped: frozenset[str] = frozenset()  # the model's weights that have had a gradient
        self._reached: frozenset[str] = frozenset()
        self._trained: frozenset[str] = frozenset()
        self._written: frozenset[str] = frozenset()
        self._moments = optimizer.moments() if optimizer else {}
        self.plans = PlanCache(
            may_fall_back=strategy.eager_regions, is_split=self.mesh.size * self.mesh.ep > self.mesh.dp
        )
        self._generic = GenericPlans(self.mesh.dp == 1 and self.batch_split.keeps_whole, self._run_eagerly, note)
        self._divider = Divider(model, strategy, self.batch_split, self._forward, note, self._generic)

    def _forget_plans(self) -> None:
        self.plans.clear()
        self._generic.clear()

    def follow_optimizer(self) -> None:
        """Each update reads the optimizer's numbers. Plans depend only on its weights, and on the moments they have."""
        if self.optimizer is None:
            return
        self.optimizer.refresh()
        before, self._moments = self._moments, self.optimizer.moments()
        now = self._moments
        if now != before:
            self._forget_plans()
        if any(now.get(name, moments) != moments for name, moments in before.items()):
            self.forget_layout()

    def follow_stepped(self, names: Collection[str]) -> None:
        """Only a load can name a weight that the plans do not train."""
        stepped = frozenset(
            name for name in names if name in self.model.weights and self.model.weights[name].is_parameter
        )
        if not self._trained.issuperset(stepped - self.stepped):
            self._forget_plans()
        self.stepped = self.context.stepped = stepped

    def forget_layout(self) -> None:
        self.layout = None
        self.context.decisions.clear()
        self._forget_plans()

    def request(
        self, mode: str, specs: Sequence[Spec], shares: Sequence[int], outputs: bool = False
    ) -> tuple[Request, list[list[MicroBatch]]]:
        """What to compile for the largest micro-batch, and every dp rank's micro-batches."""
        self.follow_optimizer()
        self.model.spreads_experts = self.mesh.ep > 1
        self.plans.next_batch()
        with collector_paused():
            request, micro_batches = self._divider.divide(Request(mode, tuple(specs), outputs=outputs), shares)
        if mode == "train" and (text := underfilled(self.mesh.pp, len(micro_batches[0]))):
            self.context.note(text)
        if mode == "train" and (text := _rounded_sum(self.strategy, len(micro_batches[0]))):
            self.context.note(text)
        return request, micro_batches

    @collector_paused()
    def plan(
        self,
        request: Request,
        history: list[tuple[str, Graph]] | None = None,
        arrays: Sequence[np.ndarray] | None = None,
    ) -> Plan:
        """For a micro-batch of these `arrays`. `history` receives the graph as it was traced, and after each pass."""
        self.model.spreads_experts = self.mesh.ep > 1
        key = (request, condition := self.model.condition())
        if history is None and (plan := self.plans.find(key, arrays)):
            return plan
        is_run = history is None and arrays is not None
        if is_run and (plan := self._generic.find(request, condition, partial(self._fits, arrays))):
            return plan
        graph, division = self._divider.graph(request, arrays)
        self.on_trace(graph)
        graph = self._with_trained(self._accepted(graph))
        steps = [("traced", graph)] if history is not None else []
        for name, graph in self.manager.steps(graph, replace(self.context, division=division)):  # noqa: B020
            if history is not None:
                steps.append((name, graph))
        if history is not None:
            history += steps
        _refuse_rounded_writes(graph)
        self.layout = self.layout or graph
        plan = self.plans.add(key, Plan(graph))
        if plan.rounds and plan.passes > 1:
            self.context.note(_repeated_work(plan))
        if is_run:
            self._generic.learn(request, condition, plan, self.plans.is_current, partial(self._with_symbols, arrays))
        return plan

    def _run_eagerly(self, mode: str, causes: dict[str, str]) -> bool:
        return self.strategy.eager_regions and self.model.run_eagerly(mode, causes)

    def _fits(self, arrays: Sequence[np.ndarray] | None, plan: Plan, binding: Binding) -> bool:
        return self.plans.is_current(plan) and fits(plan.graph, arrays, binding)

    def _with_symbols(self, arrays: Sequence[np.ndarray] | None, request: Request) -> tuple[Graph, dict[Hashable, Any]]:
        """The hints have just been compiled, so all is said and settled, and any failure is the symbols' doing."""
        if own := [item for item in self.manager.passes if not item.takes_symbols]:
            raise NotGeneric(f"pass {own[0].name or type(own[0]).__name__!r} does not set takes_symbols")
        context = replace(self.context, note=lambda text: None, decisions=dict(self.context.decisions))
        try:
            with followed():
                decisions = self._divider.decisions(request)
                graph, division = self._divider.graph(request, arrays)
                return self.manager.apply(self._with_trained(graph), replace(context, division=division)), decisions
        except NotGeneric:
            raise
        except Exception as error:
            raise_interrupt(error)
            raise NotGeneric(f"the model's graph fails on symbolic sizes ({words_of(error)})") from error

    def _forward(self, request: Request, arrays: Sequence[np.ndarray] | None, view: View) -> Graph:
        traces = {} if self._traces is None or is_following() else self._traces
        key = request.mode, request.specs, view, self.model.spreads_experts
        graph = traces.get(key)
        if graph is None or not fits(graph, arrays):
            graph = traces[key] = self.model.trace(request.mode, request.specs, arrays, view)
        wanted = {n: out for n, out in graph.outputs.items() if request.outputs or not n.startswith("output")}
        graph = dce(graph.replace(outputs=wanted, training=request.mode == "train"))
        return with_denominators(graph) if request.mode == "eval" else graph

    def _accepted(self, graph: Graph) -> Graph:
        for region in regions_of(graph):
            if not self.strategy.eager_regions:
                raise ModelError(
                    f"{region.cause}, so this call cannot be compiled, and {self.strategy.where('eager_regions')} is "
                    "false; set it to true to run the call eagerly, or write it with Paddle's ops alone"
                )
            self.context.note(f"{region.cause}, so the call around it runs eagerly; a dry run shows what that costs")
        return graph

    def _with_trained(self, graph: Graph) -> Graph:
        written = self._written | {graph.names[op.args[0]] for op in graph.ops if op.impl is STORE}
        reached, trained, waiting = self._reached, self._trained, frozenset[str]()
        if graph.training:
            reached = trained_weights.reached(graph, offered := self._offered())
            trained = reached | (self.stepped & offered)
            waiting = trained_weights.conditional(graph, reached)
            graph = trained_weights.with_unused(graph, {n: self.model.weights[n] for n in sorted(trained - reached)})
        if (reached, trained, written) != (self._reached, self._trained, self._written):
            if graph.training and self.layout is not None:
                self.plans.note_other_weights(graph)
            self._reached, self._trained, self._written = reached, trained, written
            self.forget_layout()
        variables = {
            name: replace(
                variable,
                trainable=name in trained,
                is_weight=variable.is_weight and name not in written,
                marks={**variable.marks, CONDITIONAL: ""} if name in waiting else variable.marks,
            )
            for name, variable in graph.variables.items()
        }
        return graph.replace(variables=variables, device=self.context.device)

    def _offered(self) -> set[str]:
        if self.optimizer is None:
            raise ModelError("training needs an optimizer; pass one to auto.Engine")
        weights = self.model.weights
        return {name for name in self.optimizer.hyperparams if name in weights and not weights[name].frozen}


def _refuse_rounded_writes(graph: Graph) -> None:
    for name, output in graph.outputs.items() if graph.storage.masters else ():
        if name.startswith(WRITE):
            raise ModelError(
                f"{graph.producers[output.value].source or 'the model'}: forward writes to {name.removeprefix(WRITE)}, "
                "which would round its master weight in every update; write between updates, or set amp.level: o1"
            )


def _repeated_work(plan: Plan) -> str:
    posts = (op for each, _ in reversed(plan.rounds) for op in each.graph.ops if op.impl is POST)
    line = next((op.source for op in posts if op.role == "forward" and op.source), "the model")
    return (
        f"{line}: this needs all micro-batches first, so each runs {plan.passes} times; whole_batch_loss: false would "
        "run it once, as a batch by itself"
    )


def _rounded_sum(strategy: Strategy, micro_batches: int) -> str | None:
    """What to tell the user once a sum of gradients keeps no more than four bits of each term."""
    amp = strategy.amp
    if not amp.enable or amp.level == "o1" or amp.use_master_grad:
        return None
    bits = _SIGNIFICANT_BITS[amp.dtype]
    if micro_batches < 2 ** (bits - 4):
        return None
    return (
        f"amp: the gradients of an update's many micro-batches are summed in {amp.dtype}, which drops any term below "
        f"1/{2**bits} of the sum; set amp.use_master_grad: true to sum them in float32"
    )
