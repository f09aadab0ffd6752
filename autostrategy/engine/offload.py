"""Offloading state between phases of work."""

import difflib
import os
import tempfile
from collections.abc import Iterable

from autostrategy.backend import modes
from autostrategy.engine.session import Session
from autostrategy.errors import ModelError, StrategyError
from autostrategy.graph.storage import Offload
from autostrategy.runtime.state.buckets import BucketState

_KINDS = ("optim_states", "hp_params", "lp_params", "lp_grads", "contiguous_grad_buffer")


def offload_states(
    session: Session,
    include: str | Iterable[str] | None,
    device: str | None,
    pin_memory: bool,
    nvme_path: str | os.PathLike[str] | None,
) -> None:
    kinds = _kinds(include)
    session.refuse_within_blocks("offload its states")
    if session.waiting:
        raise ModelError("offload_states would drop the gradients of backward(); call update() or clear_grad() first")
    if device not in (None, "cpu", "nvme"):
        raise StrategyError(f"offload_states: device is {device!r}; choose cpu or nvme")
    if session.placed is None:
        session.note("offload_states has no effect before the first batch, which allocates the state")
        return
    on_cpu, config = modes.device() == "cpu", session.strategy.offload
    folder = None
    if device == "nvme" or (device is None and (on_cpu or nvme_path)):
        folder = os.fspath(nvme_path or config.optimizer.nvme_path or config.param.nvme_path or tempfile.gettempdir())
    elif on_cpu:
        session.note('offload_states frees only gradients: the state is in host memory already; use device="nvme"')
        kinds &= {"lp_grads", "contiguous_grad_buffer"}
    if "optim_states" in kinds and session.optimizer and session.optimizer.is_opaque:
        session.note(f"offload_states leaves the state of this {session.optimizer.name}, which keeps it itself")
    with modes.eager():
        offload = Offload(folder, "offload_states(nvme_path=...)", pinned=pin_memory)
        session.placed.offload(lambda bucket_state, slot: not kinds.isdisjoint(_kinds_of(bucket_state, slot)), offload)


def reload_states(session: Session) -> None:
    if session.placed is not None:
        with modes.eager():
            session.placed.reload()


def _kinds(include: str | Iterable[str] | None) -> set[str]:
    given = _KINDS if include is None else [include] if isinstance(include, str) else list(include)
    for kind in given:
        if kind not in _KINDS:
            near = difflib.get_close_matches(str(kind), _KINDS, 1)
            advice = f'did you mean "{near[0]}"?' if near else f"choose among {', '.join(_KINDS)}"
            raise StrategyError(f"offload_states: no kind of state is named {kind!r}; {advice}")
    return set(given)


def _kinds_of(bucket_state: BucketState, slot: str) -> set[str]:
    """Without master weights, one copy is both the weights that forward reads and those that are updated."""
    if slot == "grad":
        return {"lp_grads", "contiguous_grad_buffer"}
    kinds = {kind for kind, name in (("lp_params", "param"), ("hp_params", bucket_state.exact)) if name == slot}
    return kinds or {"optim_states"}
