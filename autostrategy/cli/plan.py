"""`autostrategy plan`"""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from autostrategy import limits
from autostrategy.cli.common import ClusterName, Device, Overrides, load_strategy, within
from autostrategy.cli.subject import BatchSize, ModelName, Script, SeqLen, Subject
from autostrategy.utils.terminal import printable

if TYPE_CHECKING:
    from autostrategy.engine.batch import Batch
    from autostrategy.engine.session import Session


def plan(
    context: typer.Context,
    file: Annotated[
        str | None, typer.Argument(metavar="[FILE]", help="A strategy file or a preset, whose fields are kept.")
    ] = None,
    world_size: Annotated[
        int | None,
        typer.Option(
            min=1,
            callback=within(limits.RANKS),
            help="The number of ranks. [all devices of a cluster file that has hosts]",
        ),
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The limit for each rank, as in 80GiB. [90% of a device]")
    ] = None,
    device: Device = None,
    cluster: ClusterName = None,
    calibrate: Annotated[bool, typer.Option("--calibrate", help="Time this machine afresh.")] = False,
    model: ModelName = None,
    script: Script = None,
    batch_size: BatchSize = None,
    seq_len: SeqLen = None,
    overrides: Overrides = None,
) -> None:
    """Print the fastest strategy that fits, as YAML. The runners-up go to standard error."""
    written = load_strategy(file, overrides)
    asked = load_strategy(file, overrides, memory=memory, cluster=cluster)
    subject = Subject(model, script, context.obj, batch_size, seq_len)

    def search(session: "Session", batch: "Batch") -> str:
        from autostrategy.engine.autotune import choose
        from autostrategy.planner import explain
        from autostrategy.planner.machine import cluster_for, cost_model_for
        from autostrategy.strategy.tree import nested

        named = cluster_for(asked, device)
        ranks = world_size or (named and named.hosts and named.hosts * named.devices)
        if not ranks:
            raise typer.BadParameter("give the number of ranks to plan for", param_hint="--world-size")
        limits.RANKS.check(ranks, "the cluster's hosts x devices", "plan for some of them with --world-size")
        if calibrate and named:
            raise typer.BadParameter("the plan is for other hardware than this machine", param_hint="--calibrate")
        found = choose.search(session, batch, ranks, cost_model_for(asked, ranks, device, calibrate))
        best, *others = found.run()
        print(explain.table(found, [best, *others]), file=sys.stderr)
        for note in (*found.notes, *best.notes):
            print(f"note: {printable(note)}", file=sys.stderr)
        written.from_dict(nested(best.chosen))
        if written.auto_mode == "full":
            written.auto_mode = "semi"  # there is nothing left to choose
            written.planner.memory = written.planner.memory if written.tuning.enable else None
        return explain.commented(found, best, written)

    print(subject.use(asked, search))
