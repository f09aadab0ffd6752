"""Measuring the figures of a cluster file on the hardware at hand."""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import paddle

from autostrategy.backend import modes, tensors
from autostrategy.comm import Group

_NUMEL = 1 << 22


def _seconds(work: Callable[[], Any]) -> float:
    times = []
    for _ in range(6):
        start = perf_counter()
        work()
        modes.synchronize()
        times.append(perf_counter() - start)
    return statistics.median(times[1:])


def _flops(dtype: str) -> float | None:
    if not tensors.has_kernel("matmul", dtype):
        return None
    side = 768 if modes.device() == "cpu" else 8192
    square = tensors.full([side, side], 0.5, dtype)
    return 2 * side**3 / _seconds(lambda: paddle.matmul(square, square))


def _disk(folder: Path) -> float:
    data = np.ones(_NUMEL, np.float32).data
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        return 2 * data.nbytes / _seconds(lambda: (file.seek(0), file.write(data), file.seek(0), file.readinto(data)))


def device(folder: Path) -> dict[str, Any]:
    numel = _NUMEL if modes.device() == "cpu" else 16 * _NUMEL
    first, second, tiny = (tensors.full([size], 1, "float32") for size in (numel, numel, 1))
    host = np.ones(_NUMEL, np.float32)
    return {
        "flops": _flops("float32"),
        "flops_16bit": _flops("float16"),
        "memory_bandwidth": 12 * numel / _seconds(lambda: tensors.add_into(first, second)),
        "efficiency": 1,
        "op_latency": _seconds(lambda: tiny + tiny),
        "host_bandwidth": host.nbytes / _seconds(lambda: paddle.to_tensor(host)),
        "disk_bandwidth": _disk(folder),
    }


def link(group: Group) -> dict[str, float]:
    """Every member must call it."""
    small, large = (
        _seconds(partial(group.all_reduce, tensors.full([numel], 0, "float32"), "the calibration of a link"))
        for numel in (256, _NUMEL)
    )
    sent = 2 * 4 * _NUMEL * (group.size - 1) / group.size
    return {"bandwidth": sent / large, "latency": small / (group.size - 1).bit_length()}
