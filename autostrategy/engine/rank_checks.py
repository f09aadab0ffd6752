"""Ranks that were started with different strategies, models or batches are told so before they train."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from autostrategy.backend.capture.model import Model
from autostrategy.backend.capture.nests import Held
from autostrategy.backend.capture.specs import Kind
from autostrategy.backend.state.optimizers import Optimizer
from autostrategy.comm import Group
from autostrategy.engine.batch import Batch
from autostrategy.errors import ModelError, StrategyError
from autostrategy.graph import Graph
from autostrategy.runtime.mesh_groups import MeshGroups
from autostrategy.strategy import Strategy

_PER_HOST = ("nvme_path", "trace_path", "planner.cluster")


def _difference(group: Group, facts: Mapping[str, Any], what: str) -> str | None:
    """The first of `facts` on which the ranks disagree."""
    digest = hashlib.sha1(repr(sorted(facts.items())).encode()).hexdigest()
    if len(set(group.exchange(digest, f"the comparison of {what}"))) == 1:
        return None
    ranks = group.exchange({key: str(value) for key, value in facts.items()}, f"the comparison of {what}")
    return _first_difference(dict(zip(group.ranks, ranks)))


def _first_difference(by_rank: Mapping[int, Mapping[str, str]]) -> str | None:
    (first, expected), *others = by_rank.items()
    for rank, other in others:
        for key in {**expected, **other}:
            if expected.get(key) != other.get(key):
                own, theirs = (each.get(key, "not set") for each in (expected, other))
                return f"{key} is {own} on rank {first} but {theirs} on rank {rank}"
    return None


def same_setup(group: Group, strategy: Strategy, model: Model, optimizer: Optimizer | None) -> None:
    settings = {field: value for field, value in strategy.changed().items() if not field.endswith(_PER_HOST)}
    if found := _difference(group, settings, "strategies"):
        raise StrategyError(f"the ranks have different strategies: {found}; give every rank the same one")
    facts: dict[str, Any] = {name: f"{w.dtype}{list(w.shape)}" for name, w in model.weights.items()}
    if optimizer is not None:
        facts |= {f"the update of {name}": hyper for name, hyper in optimizer.hyperparams.items()}
        facts["the learning rate"] = optimizer.learning_rate()
    if found := _difference(group, facts, "models"):
        raise ModelError(f"the ranks have different models: {found}; build the same one on every rank")


def same_graph(group: Group, graph: Graph) -> None:
    is_alike = not any(variable.peers for variable in graph.variables.values())  # or else ranks have other experts
    facts = {f"op {n}": op.kind + f" in {op.layer or 'the model'}" * is_alike for n, op in enumerate(graph.ops)}
    feeds: dict[str, Any] = {f"feed {index}": (value.shape, value.dtype) for index, value in enumerate(graph.feeds)}
    feeds |= {guard.key: guard.value for guard in graph.assumes.guards} if graph.assumes else {}
    if _difference(group, feeds, "feeds"):  # ranks that bring other batches have other ops, on weights that lie alike
        facts = {f"bucket {bucket.number}": str(bucket) for bucket in graph.buckets}
    if found := _difference(group, facts, "programs"):
        raise ModelError(f"the ranks have different models: {found}; build the same one on every rank")


def _checksum(array: np.ndarray) -> str:
    if array.dtype.hasobject:
        return xxhash.xxh3_64_hexdigest(" ".join(map(_checksum, array)).encode())
    return xxhash.xxh3_64_hexdigest(np.ravel(array).view(np.uint8).data)


def same_batch(axes: MeshGroups, batch: Batch, is_global: bool) -> None:
    """A global batch must be the same on all ranks, and a dp rank's share on all that hold its part of the model."""
    if axes.world.size == (1 if is_global else axes.mesh.dp):
        return
    own = {
        name: (spec.dtype if isinstance(spec.value, Held) else repr(spec.value))
        if spec.kind is Kind.CONSTANT
        else f"{spec.dtype}{list(array.shape)} with checksum {_checksum(array)}"
        for name, array, spec in zip(batch.names, batch.arrays, batch.specs)
    }
    firsts: dict[int, tuple[int, dict[str, str]]] = {}
    shares = axes.group("world").exchange([0 if is_global else axes.data_rank, own], "the comparison of batches")
    for rank, (share, facts) in enumerate(shares):
        first, expected = firsts.setdefault(share, (rank, facts))
        if facts != expected:
            raise different_batches(_first_difference({first: expected, rank: facts}))


def different_batches(found: str | None) -> ModelError:
    return ModelError(
        f"the ranks have different batches: {found}; every rank must pass the same global batch, so seed "
        "NumPy, Paddle and any shuffling alike and draw from them on all ranks or on none, or set split_data: false "
        "if each dp rank brings its own share"
    )
