"""snip_momentum: blocks ranked across layers by a running sum of |weight x gradient|, and pruned step by step."""

import re
from typing import NamedTuple

import numpy as np

from autostrategy.backend import tensors
from autostrategy.compression.transforms.quantize import highest
from autostrategy.compression.transforms.records import KEY
from autostrategy.runtime.state.training_state import State

from .sites import Site

_MOMENTUM = 0.9


class Blocks(NamedTuple):
    """One weight as blocks of `rows` output features by `columns` input features."""

    weight: str
    shape: tuple[int, ...]
    outputs: int
    rows: int
    columns: int
    pruned: int = 0  # of a block's elements, for "N of every M"; 0 for all

    @classmethod
    def of(cls, site: Site, pattern: str) -> "Blocks | None":
        first, second = map(int, re.split("[x:]", pattern))
        sizes = (1, second, first) if ":" in pattern else (first, second)
        if site.shape[site.outputs] % sizes[0] or site.shape[site.inputs] % sizes[1]:
            return None
        return cls(site.weight, site.shape, site.outputs, *sizes)

    @property
    def scores(self) -> str:
        return f"{self.weight}@snip_scores"

    @property
    def scored(self) -> tuple[int, ...]:
        """The shape of the scores, which is that of the blocks unless their elements are told apart."""
        count = int(np.prod(self.shape)) // (self.rows * self.columns)
        return count, self.columns if self.pruned else 1

    def cut(self, array: np.ndarray) -> np.ndarray:
        """A row for each block."""
        matrix = np.moveaxis(array, (self.outputs, 1 - self.outputs), (0, -1)).reshape(self.shape[self.outputs], -1)
        blocks = matrix.reshape(-1, self.rows, matrix.shape[1] // self.columns, self.columns)
        return blocks.swapaxes(1, 2).reshape(-1, self.rows * self.columns)

    def joined(self, blocks: np.ndarray) -> np.ndarray:
        height = self.shape[self.outputs]
        matrix = blocks.reshape(height // self.rows, -1, self.rows, self.columns).swapaxes(1, 2)
        moved = matrix.reshape(height, *self.shape[2:], self.shape[1 - self.outputs])
        return np.moveaxis(moved, (0, -1), (self.outputs, 1 - self.outputs))

    def spared(self, scores: np.ndarray) -> np.ndarray:
        """The elements that a pruned block keeps."""
        if not self.pruned:
            return np.zeros(scores.shape, bool)
        return scores.argsort(1, kind="stable").argsort(1) >= self.pruned


class Snip(NamedTuple):
    start: int
    end: int
    stride: int
    pools: list[tuple[float, list[Blocks]]]  # the share kept of the layers that are ranked together

    def _progress(self, updates: int) -> float:
        if updates < self.start or updates >= self.end:
            return float(updates >= self.end)
        return ((updates - self.start) // self.stride + 1) / (-((self.start - self.end) // self.stride) + 1)

    def score(self, state: State, unscale: float) -> None:
        """Once the gradients are reduced. A frozen weight gets no score, and stays dense."""
        if state.counters.metadata.get(KEY, {}).get("snipped") == 1:
            return
        for blocks in (blocks for _, pool in self.pools for blocks in pool):
            if blocks.weight in state.bucket_of and state.bucket_of[blocks.weight].trainable:
                grad = _whole_gradient(state, blocks.weight) * unscale
                gain = blocks.cut(np.abs(tensors.to_numpy(state.whole(blocks.weight)) * grad))
                scores = state.value(blocks.scores)
                total = _MOMENTUM * tensors.to_numpy(scores) + (gain if blocks.pruned else gain.sum(1, keepdims=True))
                tensors.assign(scores, tensors.from_numpy(total))

    def prune(self, state: State) -> None:
        """Catch up with the schedule, as soon as there are scores. The share that is pruned rises as a cubic."""
        saved, progress = state.counters.metadata.setdefault(KEY, {}), self._progress(state.counters.updates)
        if progress <= saved.get("snipped", 0):
            return
        for ratio, pool in self.pools:
            found = ((blocks, tensors.to_numpy(state.value(blocks.scores))) for blocks in pool)
            if scored := [(blocks, scores) for blocks, scores in found if scores.any()]:
                _mask(state, scored, ratio, 1 - (1 - progress) ** 3)
                saved["snipped"] = progress


def _mask(state: State, scored: list[tuple[Blocks, np.ndarray]], ratio: float, reached: float) -> None:
    first = scored[0][0]
    share = min((1 - ratio) * (first.columns / first.pruned if first.pruned else 1), 1) * reached  # of the blocks
    spared = [blocks.spared(scores) for blocks, scores in scored]
    losses = [(scores * ~stay).sum(1) for (_, scores), stay in zip(scored, spared)]
    for loss in () if first.pruned else losses:
        loss[loss.argmax()] = np.inf  # a layer without any block would cut the model in two
    every = np.concatenate(losses)
    whole = highest(every, 1 - share) if share < 1 else np.zeros(every.shape, bool)
    for (blocks, _), stay, kept in zip(scored, spared, np.split(whole, np.cumsum([len(loss) for loss in losses]))):
        mask = np.broadcast_to(stay | kept[:, None], (len(kept), blocks.rows * blocks.columns))
        target = state.value(f"{blocks.weight}@sparse_pruning_mask")
        tensors.assign(target, tensors.from_numpy(blocks.joined(mask).astype("uint8")))


def _whole_gradient(state: State, name: str) -> np.ndarray:
    bucket_state, storage = state.bucket_state_of(name), state.layout.storage
    if bucket_state and storage.degree(bucket_state.bucket) > 1 and not storage.shard_grads:
        # At stage 1 the buffer is whole, but only this rank's range of it has been reduced.
        slot, what = bucket_state.slot("grad"), f"the gather of the gradient of {name}"
        state.axes.group(bucket_state.bucket.shard_axis).all_gather(
            slot.read(0, slot.stop), slot.read(bucket_state.start, bucket_state.stop), what
        )
    return tensors.to_numpy(state.whole(name, "grad"))
