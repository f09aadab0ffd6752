"""Optimizers that make their own update. Each weight goes whole to the ranks whose shard it lies in."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from autostrategy.backend import tensors
from autostrategy.backend.state.optimizers import Optimizer
from autostrategy.backend.tensors import Tensor
from autostrategy.graph.mesh import WORLD
from autostrategy.runtime.slots import OffloadedSlot
from autostrategy.runtime.state.training_state import State


def step(
    state: State, optimizer: Optimizer, grads: Mapping[str, Callable[[Tensor], Tensor]], rows: Mapping[str, np.ndarray]
) -> None:
    """`grads` has the weights to update, each with what unscales and clips its gradient."""
    places = {name: (held, held.members[name]) for name in grads if (held := state.bucket_state_of(name))}
    updates = {}
    for name, (held, member) in places.items():
        weight, grad = (held.slot(slot).read(member.offset, member.end) for slot in (held.exact, "grad"))
        updates[name] = weight.reshape(member.shape), grads[name](grad.reshape(member.shape))
    optimizer.step(updates, rows)
    for name, (held, member) in places.items():
        for slot in {held.exact} if state.shares_masters(held) else {held.exact, "param"}:
            if slot != held.exact or isinstance(held.slot(slot), OffloadedSlot):
                held.slot(slot).write(member.offset, updates[name][0].reshape([-1]))
        if (weight := state.model.weights[name]).moved:
            state.share(weight)
        _offload(state, optimizer, name)


def _offload(state: State, optimizer: Optimizer, name: str) -> None:
    if (offload := state.layout.storage.offload_state) is None:
        return
    readers: dict[str, Callable[[], Tensor]] = {}
    for slot, values in optimizer.own_state(name).items():
        flat, dtype = tensors.alias(values).reshape([-1]), tensors.dtype_name(values.dtype)
        if flat.shape[0] <= 1:  # such as a count, which may have to stay on the host
            readers[slot] = partial(tensors.alias, values)
            continue
        kept = state.parked.get((name, slot))
        if kept is None or (kept.stop, kept.dtype) != (flat.shape[0], dtype):
            kept = state.parked[name, slot] = state.offload_store.slot(0, flat.shape[0], dtype, offload)
        kept.write(0, flat)
        readers[slot] = partial(_read, kept, tuple(values.shape))
    optimizer.park(name, lambda: {slot: read() for slot, read in readers.items()})


def _read(kept: OffloadedSlot, shape: tuple[int, ...]) -> Tensor:
    return kept.read(0, kept.stop).reshape(shape)


def hand_over(state: State, optimizer: Optimizer, to_all: bool = False) -> None:
    """Move what the optimizer keeps to the ranks that update each weight, and off the others."""
    group, what = state.axes.group(WORLD), "handing over the optimizer's state"
    names = [name for name, hyper in optimizer.hyperparams.items() if hyper.kind == "other" and name in state.bucket_of]
    if not names:
        return
    # For each weight, 1 where a rank has its state and 2 where it needs it.
    own = np.array([optimizer.has_own_state(name) + 2 * (to_all or state.steps(name)) for name in names], "uint8")
    ranks = np.stack([flags for (flags,) in group.gather_arrays([own], what)], 1)
    for name, flags in zip(names, ranks):
        if (flags == 2).any() and (flags & 1).any():
            holder = int((flags & 1).argmax())
            states = optimizer.own_state(name) if group.rank == holder else {}
            types = {slot: (list(each.shape), tensors.dtype_name(each.dtype)) for slot, each in states.items()}
            for slot, (shape, dtype) in group.exchange(types, what)[holder].items():
                states[slot] = tensors.on_device(states[slot]) if slot in states else tensors.empty(shape, dtype)
                group.broadcast(states[slot], holder, what)
            if flags[group.rank] == 2:
                optimizer.set_own_state(name, states)
        if flags[group.rank] & 1:  # what is still in a checkpoint is read now, since that may be deleted
            optimizer.set_own_state(name, optimizer.own_state(name) if flags[group.rank] & 2 else {})
