"""A dry run as text."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import groupby

from autostrategy.backend.lower import executor
from autostrategy.compiler.plan import Plan, Routine
from autostrategy.engine.dry_run import DryRun
from autostrategy.graph import Graph
from autostrategy.graph.folding import folded
from autostrategy.graph.mesh import DATA, PIPELINE
from autostrategy.graph.printer import show_chunk, show_type
from autostrategy.schedule import draw
from autostrategy.utils.sizes import show_bytes, show_seconds
from autostrategy.utils.terminal import printable, show_name


def text(run: DryRun, diff: bool = False, pir: bool = False, fold: bool = False) -> str:
    """With `fold`, repeated blocks of the program and of the diffs are shown once."""
    parts: list[Iterable[str]] = [_diffs(run, fold)] if diff else []
    program = _program(run, pir)  # lazy, as values are numbered when they are first shown
    parts += [_by_routine(program) if fold else program, _overview(run), _regions(run), _guards(run), _table(run)]
    if run.mesh.pp > 1:
        parts.append(["# schedule", draw(run.timeline(run.rank or 0))])
    parts.append([f"note: {printable(note)}" for note in run.notes])
    return "\n\n".join(filter(None, ("\n".join(part) for part in parts)))


def _by_routine(program: Iterable[str]) -> Iterator[str]:
    """Each routine is folded by itself, so that all of their titles stay."""
    single = "\n".join(program).split("\n")  # a PIR program has several lines
    for _, lines in groupby(single, lambda line: line.startswith("# rank ")):
        yield from folded(list(lines))


def _overview(run: DryRun) -> Iterator[str]:
    own = run.micro_batches[run.mesh.index(run.rank or 0, DATA)]
    sizes = " or ".join(map(str, sorted({micro_batch.size for micro_batch in own}, reverse=True)))
    yield f"# mesh {run.mesh} on {run.device}: this rank takes {len(own)} x {sizes} of {run.samples} samples"
    changes = [(show_name(name), printable(change)) for name, change in run.changes().items()]
    width = max((len(name) for name, _ in changes), default=0)
    yield from (f"{name:<{width}}  {change}" for name, change in changes)


def _regions(run: DryRun) -> Iterator[str]:
    if run.regions:
        yield f"# eager regions: {run.compiled_flops:.1%} of the forward FLOPs are compiled"
    for region in run.regions:
        yield printable(f"{region.line}: {region.cause}")
        calls = f"{region.calls} call{'s' * (region.calls > 1)}"
        yield f"    {calls}, {region.flops_share:.1%} of the FLOPs, {region.time_share:.1%} of the computing time"
        yield f"    not estimated: {'; '.join(region.not_estimated)}"


def _guards(run: DryRun) -> Iterator[str]:
    if run.guards:
        yield "# guards: a batch that gives another answer gets another plan"
    yield from (printable(f"{guard.line}: {guard}") for guard in run.guards)


def _diffs(run: DryRun, fold: bool) -> Iterator[str]:
    changes = run.changes()
    for diff in run.diffs():
        lines = folded(diff.lines, diff.around_cuts) if fold else diff.lines
        yield from (f"# pass {show_name(diff.name)}: {printable(changes[diff.name])}", *diff.sides, *lines, "")


def _program(run: DryRun, pir: bool) -> Iterator[str]:
    rank = run.rank or 0
    plan, stage = run.plan(rank), run.mesh.index(rank, PIPELINE)
    graph, printer = plan.graph, run.printer
    place = ", ".join(f"{axis}={run.mesh.index(rank, axis)}" for axis in run.mesh.shown_axes)
    title = f"# rank {rank} of {run.mesh.size} ({place})"
    if not plan.rounds:
        yield from _routines(run, plan, stage, title, pir)
    for number, (each, own) in enumerate(plan.rounds, 1):
        scope = "once" if each.is_whole else "for each micro-batch"
        yield from _routines(run, own, stage, f"{title}, round {number} of {len(plan.rounds)} ({scope})", pir)
    held = [bucket for bucket in graph.buckets if stage in graph.owners(bucket)]
    yield f"{title}, update"
    yield from printer.ops(graph, plan.update(stage))
    yield ""
    for bucket in held:
        names = [show_name(member.name) for member in bucket.members]
        listed = ", ".join(names) if len(names) < 3 else f"{len(names)} weights, {names[0]} to {names[-1]}"
        yield f"# {bucket}: {bucket.numel} x {bucket.dtype}{'' if bucket.trainable else ', frozen'}: {listed}"


def _routines(run: DryRun, plan: Plan, stage: int, title: str, pir: bool) -> Iterator[str]:
    graph, printer = plan.graph, run.printer
    peer = "chunk" if graph.schedule.virtual > 1 else "stage"
    for chunk in plan.chunks(stage):
        for role, ahead in (("forward", 1), ("backward", -1), ("weight", 0)):
            routine = plan.routine(role, chunk)
            if routine.ops or routine.takes:
                yield f"{title}, {show_chunk(graph, chunk)}, {role}"
                for value in routine.takes:
                    yield f"{printer.name(graph, value)} = recv({peer}={chunk - ahead})  # {show_type(value)}"
                yield from _pir(run, graph, routine) if pir else printer.ops(graph, routine.ops)
                yield from (f"send({printer.name(graph, v)}, {peer}={chunk + ahead})" for v in routine.gives)
                yield from (f"return {show_name(n)} = {printer.name(graph, v)}" for n, v in routine.reports.items())
                yield ""


def _pir(run: DryRun, graph: Graph, routine: Routine) -> Iterator[str]:
    for step in routine.steps:
        if step.ops[0].primitive:
            yield run.printer.op(graph, step.ops[0])
        else:
            reads, writes = (", ".join(run.printer.name(graph, v) for v in vs) for vs in (step.inputs, step.outputs))
            yield f"{writes} = run({reads}) {str(executor.lower(*step.program)).rstrip()}"


def _table(run: DryRun) -> Iterator[str]:
    rows = [["rank", "peak", "params", "grads", "optimizer", "activations", "sent", "bubble", "offloaded"]]
    for rank, figures in run.figures().items():
        *sizes, bubble = asdict(figures).values()
        rows.append([str(rank), *map(show_bytes, sizes), f"{bubble:.1%}", show_bytes(run.offloaded(rank))])
    shown = None if any(map(run.offloaded, run.figures())) else -1
    yield "# estimates for one update"
    yield from ("".join(f"{cell:>12}" for cell in row[:shown])[8:] for row in rows)
    if run.cost_model and (timing := run.timing(0)):
        busiest = min(timing.stages, key=lambda times: times.idle)
        parts = ", ".join(f"{part} {show_seconds(value)}" for part, value in busiest._asdict().items())
        yield f"# {show_seconds(timing.seconds)} an update ({parts}): {run.cost_model.label}"
