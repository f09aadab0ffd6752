"""The largest sizes that are accepted. Each is far above any real job, and docs/limits.md states them all."""

from numbers import Integral
from typing import NamedTuple

from autostrategy.errors import StrategyError
from autostrategy.utils import host
from autostrategy.utils.sizes import show_bytes


class Limit(NamedTuple):
    most: float
    unit: str = ""

    def __str__(self) -> str:
        return f"{_show(self.most)} {self.unit}".strip()

    def problem(self, size: float) -> str | None:
        return f"{_show(size)} is above the limit of {self}" if size > self.most else None

    def check(self, size: float, place: str, advice: str = "lower it", error: type[Exception] = StrategyError) -> None:
        if problem := self.problem(size):
            raise error(f"{place}: {problem}; {advice}")


RANKS = Limit(2**17, "ranks")
PROCESSES = Limit(256, "ranks on one host")
WORKERS = Limit(256, "worker processes")
THREADS = Limit(1024, "threads")
MICRO_BATCHES = Limit(2**16, "micro-batches on a rank")
ALL_MICRO_BATCHES = Limit(2**20, "micro-batches on all data-parallel ranks")
FORWARD_PASSES = Limit(2**17, "forward passes in a schedule")
CHUNKS = Limit(1024, "chunks on a stage")
SAMPLES = Limit(2**30, "samples in a batch")
ELEMENTS = Limit(2**58, "elements in an array")
SEQUENCE = Limit(2**24, "tokens in a sequence")
LAYERS = Limit(1024, "layers")
EXPERTS = Limit(4096, "experts")
FEATURES = Limit(2**22, "features")
STREAM = Limit(2**30, "bytes from a pipe or a device")
UPDATES = Limit(10**9, "updates")
TUNING_STEPS = Limit(1000, "timed steps")
BUFFERS = Limit(1024, "buffers")
SECONDS = Limit(10**9, "seconds")
SEED = Limit(2**64 - 1)
INTEGER = Limit(2**63 - 1)
NUMBER = Limit(1e30)

_PROCESS_BYTES = 256 << 20  # less than importing Paddle takes


def check_world_size(world_size: object) -> int:
    place = "the world size"
    if not isinstance(world_size, Integral):
        raise StrategyError(f"{place} is {world_size!r}; give a whole number of ranks")
    RANKS.check(int(world_size), place, "ask for fewer")
    return int(world_size)


def check_processes(count: int, place: str) -> None:
    """For ranks that are about to be started on this host."""
    advice = "start fewer, or see what so many would do with dry-run"
    PROCESSES.check(count, place, advice)
    if count > 1 and count * _PROCESS_BYTES > host.memory():
        raise StrategyError(
            f"{place}: {count} ranks take at least {show_bytes(count * _PROCESS_BYTES)} before any tensor, and this "
            f"host has {show_bytes(host.memory())}; {advice}"
        )


def _show(size: float) -> str:
    if isinstance(size, float):
        return f"{size:,.0f}" if size.is_integer() and size < 1e15 else f"{size:g}"
    return f"{size:,}" if size < 10**30 else "a number of over 30 digits"
