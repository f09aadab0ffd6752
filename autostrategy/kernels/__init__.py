"""CPU kernels over NumPy arrays, compiled by numba on first use and cached on disk.

They compute in float32, and each array may be stored as float32, float16 or bfloat16.

Every kernel takes its outputs first, then its inputs, then scalars, and writes into arrays that the caller
allocated. None of them assumes that values are finite. A module is imported when it is first named, as in
`kernels.blas.gemm`, so that a run without fusions does not load LLVM.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = [
    "activations",
    "attention",
    "batch_norm",
    "blas",
    "broadcasting",
    "casts",
    "convolution",
    "depthwise",
    "dropout",
    "head",
    "linear",
    "loss",
    "lstm",
    "nonlinearities",
    "norms",
    "onednn",
    "pooling",
    "resizing",
    "rotary",
    "threads",
    "update",
    "windows",
]

if TYPE_CHECKING:
    from autostrategy.kernels import (
        activations,
        attention,
        batch_norm,
        blas,
        broadcasting,
        casts,
        convolution,
        depthwise,
        dropout,
        head,
        linear,
        loss,
        lstm,
        nonlinearities,
        norms,
        onednn,
        pooling,
        resizing,
        rotary,
        threads,
        update,
        windows,
    )
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")
