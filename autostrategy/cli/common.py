"""What the commands share."""

import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from autostrategy import limits
from autostrategy.errors import StrategyError
from autostrategy.utils import blas

if TYPE_CHECKING:
    from autostrategy.strategy import Strategy

FAILED_RUN = 1
BAD_INPUT = 2

# Use as `overrides: Overrides = None`.
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="FIELD=VALUE", help="Override a field, as in sharding.stage=2. Repeatable."),
]
Device = Annotated[str | None, typer.Option(metavar="cpu|gpu", help="Compile for this kind of device.")]
ClusterName = Annotated[
    str | None,
    typer.Option(
        "--cluster",
        metavar="FILE",
        help="Predict times for this hardware: a cluster file, a100, h100, or local. [a100 with --device gpu]",
    ),
]


def within(limit: limits.Limit) -> Callable[[int | None], int | None]:
    """The callback of an option that has a limit."""

    def checked(size: int | None) -> int | None:
        if size is not None and (problem := limit.problem(size)):
            raise typer.BadParameter(f"{problem}; lower it")
        return size

    return checked


def load_strategy(
    file: str | os.PathLike[str] | None, overrides: Sequence[str] | None = None, **planner: str | None
) -> "Strategy":
    """The strategy in a file or preset, or the default one for None, with `--set` and the planner's flags applied."""
    from autostrategy.strategy import Strategy

    strategy = Strategy(None if file is None else os.fspath(file), overrides=overrides or ())
    for name, value in planner.items():
        if value is not None:
            try:
                setattr(strategy.planner, name, value)
            except StrategyError as error:
                raise StrategyError(str(error).replace("planner.", "--", 1)) from None
    return strategy


def fewest_ranks(strategy: "Strategy") -> int:
    mesh = strategy.mesh
    return (mesh.dp or mesh.ep) * mesh.cp * mesh.mp * (mesh.pp or strategy.pipeline.pp_degree)


def require_paddle() -> None:
    """Exit with advice if Paddle is not installed; else prepare for its import."""
    if importlib.util.find_spec("paddle") is None:
        print(
            "this command needs PaddlePaddle; install autostrategy with its cpu or its gpu extra, "
            "as in pip install '.[cpu]' in the checkout",
            file=sys.stderr,
        )
        sys.exit(BAD_INPUT)
    os.environ.setdefault("GLOG_minloglevel", "2")
    blas.tune()
