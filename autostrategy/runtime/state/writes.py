"""Checking that what the user writes to the weights between updates, they write on every rank."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import paddle

from autostrategy.backend import tensors
from autostrategy.backend.readback import Readback
from autostrategy.backend.state.weights import Weight
from autostrategy.backend.tensors import Tensor
from autostrategy.errors import ModelError
from autostrategy.graph.mesh import WORLD
from autostrategy.runtime.mesh_groups import MeshGroups
from autostrategy.runtime.state.buckets import BucketState
from autostrategy.utils.terminal import show_name

_SAMPLE = 8  # elements. Comparing whole weights would cost as much as the optimizer's step.
_WHAT = "the comparison of the weights that were written"

Sample = list[float]


def _sampled(numel: int) -> tuple[int, int]:
    """The middle, as the first row of a table is often padding."""
    start = max(numel - _SAMPLE, 0) // 2
    return start, min(start + _SAMPLE, numel)


def _joined(samples: list[Readback]) -> np.ndarray:
    return np.concatenate([each.array() for each in samples] or [np.empty(0)])


def refuse_lost(names: Iterable[str]) -> None:
    for name in names:
        raise ModelError(
            f"{show_name(name)} was released by another engine, which alone has its values. Engines that share layers "
            "need whole weights, as under dp or sharding stage 1 or 2. To hand the weights over once, call "
            "model.set_state_dict(other.state_dict()) on every rank"
        )


class Writes:
    """Paddle does not count every write to a tensor, so one to shared memory shows only in the values."""

    def __init__(self, buckets: Collection[BucketState], weights: Mapping[str, Weight], axes: MeshGroups) -> None:
        self._buckets, self._weights, self._axes = buckets, weights, axes
        self._windows: list[list[Tensor]] | None = None  # on the samples of the shared weights, by type
        self._places: dict[str, slice] = {}
        self._seen: list[Readback] = []  # those samples, as they were last seen
        self._written: dict[str, Sample] = {}
        self.lost: set[str] = set()  # the weights whose values another engine has taken

    def reset(self) -> None:
        """Let go of the windows, as a weight is about to be shared or released."""
        self._windows, self._places = None, {}

    def _open_windows(self) -> list[list[Tensor]]:
        by_type: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for bucket_state in self._buckets if self._axes.world.size > 1 else ():
            for name, member in bucket_state.members.items():
                if self._weights[name].is_shared:
                    start, stop = _sampled(member.end - member.offset)
                    slot = bucket_state.slot(bucket_state.exact)
                    by_type[slot.dtype][name] = slot.read(member.offset + start, member.offset + stop)
        at = 0
        for windows in by_type.values():
            for name, window in windows.items():
                self._places[name], at = slice(at, at + window.shape[0]), at + window.shape[0]
        return [list(windows.values()) for windows in by_type.values()]

    def settle(self) -> None:
        """The weights as they are now are the engine's own work."""
        if self._windows is None:
            self._windows = self._open_windows()
        if self._windows:
            self._seen = [Readback(paddle.concat(windows)) for windows in self._windows]

    def look(self) -> None:
        """Find the shared weights that have changed since."""
        earlier, places = self._seen, dict(self._places)
        self.settle()
        before, now = _joined(earlier), _joined(self._seen)
        for name, place in places.items() if before.tobytes() != now.tobytes() else ():
            if before[place].tobytes() != now[place].tobytes():
                self._written[name] = now[place].tolist()

    def add(self, name: str, whole: Tensor) -> None:
        if self._axes.world.size > 1:
            flat = whole.reshape([-1])
            self._written[name] = tensors.to_numpy(tensors.window(flat, *_sampled(flat.shape[0]))).tolist()

    def forget(self, name: str) -> None:
        """It has changed again, to values that this rank does not know."""
        self._written.pop(name, None)

    def _report(self, name: str) -> Sample | None:
        """Empty for a part that was not written, and None where this rank has nothing of the weight."""
        if name in self._written:
            return self._written[name]
        if name in self._places:
            return _joined(self._seen)[self._places[name]].tolist()
        return [] if any(name in each.members for each in self._buckets) else None

    def compare(self) -> None:
        """Every rank must call it. All raise, and do so again until the writes agree."""
        group = self._axes.group(WORLD)
        found, self.lost = group.exchange([list(self._written), sorted(self.lost)[:1]], _WHAT), set()
        refuse_lost(name for _, lost in found for name in lost)
        names = sorted({name for written, _ in found for name in written})
        ranks = group.exchange([self._report(name) for name in names], _WHAT) if names else []
        for name, reports in zip(names, zip(*ranks)):
            (first, expected), *others = ((rank, sample) for rank, sample in enumerate(reports) if sample is not None)
            for rank, sample in others:
                # On an accelerator, copies that ranks update each by itself may be a few roundings apart.
                if len(sample) != len(expected) or not np.allclose(sample, expected, 1e-4, 1e-7, equal_nan=True):
                    raise ModelError(
                        f"{show_name(name)} was written between updates, and now differs between ranks {first} and "
                        f"{rank}; write the same values on every rank, and seed Paddle alike if they are random"
                    )
        self._written.clear()
