"""`autostrategy train`"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autostrategy import limits
from autostrategy.cli.capacity import check_capacity
from autostrategy.cli.common import Overrides, fewest_ranks, load_strategy, require_paddle, within
from autostrategy.cli.subject import DEFAULT_MODEL, BatchSize, ModelName, SeqLen, StrategyFile, Subject
from autostrategy.comm import launched
from autostrategy.launch.local import launch
from autostrategy.models import recipe

if TYPE_CHECKING:
    from autostrategy.strategy import Strategy


def train(
    file: StrategyFile,
    nproc: Annotated[int | None, typer.Option(min=1, help="Ranks to start. [the fewest that the mesh needs]")] = None,
    steps: Annotated[int, typer.Option(min=1, callback=within(limits.UPDATES), help="Updates to make.")] = 50,
    model: ModelName = None,
    data: Annotated[
        Path | None, typer.Option(help="A text file for a language model. [Python's language reference]")
    ] = None,
    batch_size: BatchSize = None,
    seq_len: SeqLen = None,
    overrides: Overrides = None,
) -> None:
    """Train a bundled model, on as many ranks of this host as you ask for."""
    strategy = load_strategy(file, overrides)
    subject = Subject(model, batch_size=batch_size, seq_len=seq_len)
    check_capacity(subject, strategy, nproc)
    require_paddle()
    if not (ranks := ranks_to_start(nproc, strategy)):
        _train(strategy, subject, steps, data)
        return
    options = [
        f"--steps={steps}",
        *([f"--data={data}"] if data else []),
        *(f"--set={text}" for text in overrides or ()),
    ]
    raise typer.Exit(launch(["-m", "autostrategy", "train", *options, *subject.arguments(), "--", file], ranks))


def ranks_to_start(nproc: int | None, strategy: "Strategy") -> int:
    """How many ranks a command must launch: 0 if this process is one of them already, or the only one."""
    rank, size = launched()
    if size == 1:
        ranks = nproc or fewest_ranks(strategy)
        return ranks if ranks > 1 else 0
    if rank == 0 and nproc not in (None, size):
        print(f"autostrategy: --nproc {nproc} has no effect, since a launcher started {size} ranks", file=sys.stderr)
    return 0


def _train(strategy: "Strategy", subject: Subject, steps: int, data: Path | None) -> None:
    import paddle

    from autostrategy import auto

    chosen = recipe(subject.model or DEFAULT_MODEL)
    samples = subject.batch_size or chosen.batch_size
    dataset = chosen.dataset(samples * steps, subject.seq_len, data)
    paddle.seed(strategy.seed or 0)
    with paddle.LazyGuard():
        model = chosen.build(subject.seq_len)
    engine = auto.Engine(model, chosen.loss(), chosen.optimizer(model), strategy=strategy)
    engine.fit(dataset, batch_size=samples, log_freq=max(min(steps // 10, 10), 1))
    if strategy.profiler.enable:
        engine.profiler.log_events()
