"""The checks in their order, the search for the feature at fault, and the report."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

from autostrategy.backend import modes
from autostrategy.backend.reference.determinism import frozen_statistics, without_dropout
from autostrategy.backend.reference.trainer import is_eager
from autostrategy.engine.autotune.choose import settle
from autostrategy.engine.batch import Batch
from autostrategy.engine.session import Session
from autostrategy.errors import ModelError, StrategyError
from autostrategy.graph.primitives.batch import joins_batch
from autostrategy.utils.terminal import Lines
from autostrategy.verify.compare import Comparison, Reference
from autostrategy.verify.features import NUMERICS, Setup
from autostrategy.verify.runs import PROBES, UPDATES, Groups, Runs


def verify(session: Session, batch: Batch, say: Callable[[str], None]) -> bool:
    """Whether the session's strategy trains as one device does. Every rank calls it, and gets the same answer."""
    if session.optimizer is None:
        raise ModelError("there is no training to verify; pass an optimizer to auto.Engine")
    settle(session, batch)
    if not session.is_mesh_final:
        with modes.eager():
            session.prepare("train", batch)  # annotations in forward may ask for another mesh
    setup = Setup(session.strategy, session.passes)
    with modes.eager(), ExitStack() as stack:
        mesh = session.compiler.mesh
        runs = Runs.of_first_rank(session, batch)
        say(f"mesh {mesh}, {runs.batch.samples} samples, {len(runs.start)} tensors")
        dropouts = stack.enter_context(without_dropout(session.model))
        is_split = mesh.size > 1 or len(runs.micro_batches(setup)) > 1
        if is_split and stack.enter_context(frozen_statistics(session.model)):
            say("exception: batch norm uses its running statistics on both sides, as a micro-batch has other ones")
        if not setup.strategy.whole_batch_loss:
            say("exception: whole_batch_loss is true on both sides, as DataParallel's result is not one device's")
            setup = setup.without("whole_batch_loss")
        for text in _exceptions(runs, setup):
            say(f"exception: {text}")
        exact = setup.without(*NUMERICS) if setup.numerics else setup
        checks = [_Check(runs, exact, say), *([_Check(runs, setup.started(), say)] if setup.numerics else [])]
        failed = next((check for check in checks if not check.passes()), None)
        if dropouts:
            say("exception: dropout is off on both sides, as its masks differ between layouts")
        say(failed.blame() if failed else "verified: the strategy trains as one device does")
        return failed is None


def _exceptions(runs: Runs, setup: Setup) -> Iterator[str]:
    strategy = setup.strategy
    if (groups := len(runs.summed(setup))) > 1:
        fields = [f for f in ("gradient_merge.avg", "gradient_scale") if f in strategy.changed()]
        yield (
            f"with {' and '.join(fields)} false, plain Paddle sums the gradients of the same {groups} parts of the "
            "batch, and losses are not compared"
        )
    if setup.numerics:
        names = " and ".join(setup.numerics)
        yield f"{names} changes results by design: it is off against plain Paddle, then on against itself on one device"
    if setup.started() is not setup:
        yield "every compression technique starts at the first update, whatever its schedule_offset"
    if not strategy.split_data:
        yield "split_data is false, so each rank brings its share of rank 0's batch"
    if size := runs.declared_rows:
        runs.given.prepare("train", runs.batch)
        assert runs.given.plan is not None
        graph = runs.given.plan.graph
        if any(map(joins_batch, graph.ops)) or graph.outputs["loss"].combine == "sum":
            raise ModelError(
                f"the program takes only {size} samples and its loss is not a plain mean, so Paddle's executor cannot "
                "give the whole batch's gradient; declare the batch dimension as -1"
            )
        yield f"the program takes only {size} samples, so plain Paddle averages over micro-batches of that size"


class _Check:
    """One setup against its reference: first the gradients, then training with the user's optimizer."""

    def __init__(self, runs: Runs, setup: Setup, say: Callable[[str], None]) -> None:
        self._runs, self._setup, self._say = runs, setup, say
        self._world = runs.given.axes.group("world")
        self._probing = True
        self._zero: set[str] = set()
        self._references: dict[Groups, Reference] = {}

    def passes(self) -> bool:
        optimizer, numerics = self._runs.given.optimizer, " and ".join(self._setup.numerics)
        assert optimizer is not None
        self._say(f"against {numerics} on one device:" if numerics else "against plain Paddle on one device:")
        titles = {
            True: f"losses and unclipped gradients of {PROBES} updates",
            False: f"losses and weights after {UPDATES} updates of {optimizer.name}",
        }
        for self._probing, title in titles.items():
            comparison, mismatch = self._try(self._setup)
            if mismatch:
                self._say(Lines.of([f"  {title}: MISMATCH", *mismatch.split("\n")]))
                return False
            self._say(f"  {title}: match")
            for line in _details(comparison):
                self._say(f"    {line}")
            self._zero = comparison.zero
            self._references.clear()
        return True

    def _reference(self, groups: Groups) -> Reference:
        if groups not in self._references:
            runs, setup, amp = self._runs, self._setup, self._setup.strategy.amp
            run = partial(runs.plain, groups, self._probing)
            if setup.numerics:
                run = partial(runs.in_order(groups).under, setup.on_one_device(len(groups)), self._probing)
            widens = is_eager(runs.given.model) and not setup.numerics
            self._references = {groups: Reference(run, runs.start, amp.dtype if amp.enable else "float32", widens)}
        return self._references[groups]

    def _try(self, setup: Setup) -> tuple[Comparison, str]:
        """This rank's comparison, and the mismatch on the first rank that has one."""
        groups = self._runs.summed(setup)
        try:
            found = self._runs.under(setup, self._probing, self._runs.start)
        except FloatingPointError as error:
            self._reference(groups)  # which refuses a model that is at fault itself
            return Comparison(), f"    {error}"
        # Adam magnifies a gradient that is all rounding into a full step, in any direction.
        found = {k: v for k, v in found.items() if k.name not in self._zero and (k.name or len(groups) == 1)}
        comparison = self._reference(groups).compare(found)
        mismatches = self._world.exchange(_mismatch(comparison, self._world.rank), "the comparison")
        return comparison, next(filter(None, mismatches), "")

    def blame(self) -> str:
        self._say("switching features off, one after another:")
        untried = []
        for feature, left in self._setup.stripped(self._world.size):
            try:
                _, mismatch = self._try(left)
            except (StrategyError, ModelError) as error:
                self._say(f"  without {feature}: cannot run: {error}")
                untried.append(feature)
                continue
            self._say(f"  without {feature}: {'still differs' if mismatch else 'match'}")
            if not mismatch:
                return f"responsible: {' or '.join([*untried, feature])}"
            untried.clear()
        if untried:
            return f"responsible: {' or '.join(untried)}, or the tracing of the model"
        return "responsible: no feature of the strategy; the traced model differs from plain Paddle even on one device"


def _mismatch(comparison: Comparison, rank: int) -> str:
    differing = comparison.differing
    losses = [text for key, text in differing.items() if not key.name]
    others = [f"first tensor: {text}" for key, text in differing.items() if key.name]
    lines = [*losses[:1], *others[:1], f"{len(differing)} of {comparison.compared} values differ on rank {rank}"]
    return Lines.of(f"    {line}" for line in lines) if differing else ""


def _details(comparison: Comparison) -> Iterator[str]:
    sensitive = comparison.sensitive
    yield f"largest relative error {comparison.largest:.1e}{', but for these:' if sensitive else ''}"
    if sensitive:
        worst = max(sensitive, key=sensitive.__getitem__)
        yield (
            f"exception: {len(sensitive)} of {comparison.compared} values are held to the reference's own measured "
            f"sensitivity to rounding; the furthest is {worst}, at {sensitive[worst][0]:.1e} of "
            f"{sensitive[worst][1]:.1e} allowed"
        )
    if zero := sorted(comparison.zero):
        more = f" and {len(zero) - 1} more" if zero[1:] else ""
        yield f"exception: the gradient of {zero[0]}{more} is zero but for rounding, so the weight is not compared"
