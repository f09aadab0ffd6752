"""What the speed benchmark runs, and which ratios it reports."""

import json
from typing import NamedTuple

MICRO_BATCHES = 4  # in both pipelines


class Row(NamedTuple):
    worker: str  # speed_WORKER.py
    mode: str
    ranks: int = 2
    env: tuple[tuple[str, str], ...] = ()


def _ours(ranks=2, env=(), **strategy):
    return Row("paddle", json.dumps({"fused_passes": {"enable": True}, **strategy}), ranks, env)


def _sharded(stage):
    return _ours(sharding={"enable": True, "stage": stage, "enable_overlap": True})


def _pipelined(**settings):
    settings |= {"schedule_mode": "1F1B", "accumulate_steps": MICRO_BATCHES, "enable_send_recv_overlap": True}
    return _ours(mesh={"pp": 2}, pipeline={"enable": True, **settings})


ROWS = {
    "paddle-shipped": Row("paddle", "stock", env=(("AUTOSTRATEGY_TUNE_BLAS", "0"),)),
    "paddle-blas": Row("paddle", "stock"),
    "torch-ddp": Row("torch", "ddp"),
    "torch-threads": Row("torch", "threads", 1, (("OMP_NUM_THREADS", "2"),)),
    "torch-compile": Row("torch", "ddp+compiled"),
    "torch-compile-threads": Row("torch", "threads+compiled", 1, (("OMP_NUM_THREADS", "2"),)),
    "torch-fsdp2": Row("torch", "fsdp2"),
    "torch-pipelining": Row("torch", "pipelining"),
    "torch-dtensor": Row("torch", "dtensor"),
    "deepspeed-zero1": Row("torch", "zero1"),
    "deepspeed-zero3": Row("torch", "zero3"),
    "ours-one-core": _ours(1, (("AUTOSTRATEGY_THREADS", "1"),)),
    "ours-threads": _ours(1),
    "ours-dp": _ours(dp_optimization={"enable": True}),
    "ours-sharding1": _sharded(1),
    "ours-sharding3": _sharded(3),
    "ours-pp": _pipelined(),
    "ours-pp-split": _pipelined(split_backward=True),
    "ours-mp": _ours(mesh={"mp": 2}),
}
_TORCH, _OURS = "torch-ddp torch-threads torch-compile torch-compile-threads", "ours-threads ours-dp ours-sharding1"


def _in_bfloat16(row):
    if row.worker == "torch":
        return row._replace(mode=f"{row.mode}+autocast")
    amp = {"enable": True, "dtype": "bfloat16", "level": "o1"}  # with float32 weights, as under autocast
    return row._replace(mode=json.dumps(json.loads(row.mode) | {"amp": amp}))


ROWS |= {f"{name}-bf16": _in_bfloat16(ROWS[name]) for name in f"{_TORCH} {_OURS}".split()}
_TORCH_BF16, _OURS_BF16 = (" ".join(f"{name}-bf16" for name in names.split()) for names in (_TORCH, _OURS))

# Each workload's heats. The rows of a heat are in memory together and take turns.
HEATS = {
    "gpt-tiny": [
        f"paddle-shipped paddle-blas {_TORCH} deepspeed-zero1 ours-one-core {_OURS} {_TORCH_BF16} {_OURS_BF16}",
        "torch-fsdp2 deepspeed-zero3 ours-sharding3 torch-pipelining ours-pp ours-pp-split torch-dtensor ours-mp",
    ],
    "gpt-768": [f"{_TORCH} {_OURS}", f"{_TORCH_BF16} {_OURS_BF16}"],
    "smollm2-135m": [
        "torch-threads ours-threads ours-threads-bf16 ours-sharding1-bf16",
        "torch-threads-bf16 torch-compile-threads-bf16 torch-ddp-bf16",
    ],
    "mlp": ["paddle-shipped paddle-blas ours-dp ours-sharding1", "torch-ddp torch-threads ours-threads ours-mp"],
    "llama-tiny": ["paddle-blas torch-ddp torch-threads ours-dp ours-sharding1"],
    "resnet18": ["paddle-blas torch-ddp ours-dp ours-sharding1"],
    "resnet18-128": [f"{_TORCH} {_OURS}"],
}

_DATA_PARALLEL, _EAGER_TORCH = "ours-dp ours-sharding1", "torch-ddp torch-threads"
_LANGUAGE = "gpt-tiny", "gpt-768", "smollm2-135m"
# A workload, our rows, the peer's rows, and the speed-up aimed at. On each side the fastest row counts.
TARGETS = [
    ("gpt-tiny", _DATA_PARALLEL, "paddle-blas", 1.5),
    ("gpt-tiny", _OURS, _TORCH, 1.5),
    ("gpt-768", _OURS, _TORCH, 2.0),
    ("resnet18-128", _OURS, _TORCH, 1.1),
    *((name, _OURS_BF16, _TORCH_BF16, 1.2) for name in _LANGUAGE),
    *((name, _OURS_BF16, _OURS, 1 / 1.15) for name in _LANGUAGE),
    ("gpt-tiny", _DATA_PARALLEL, "ours-one-core", 1.8),
    ("gpt-tiny", "ours-sharding1", "deepspeed-zero1", 1.15),
    ("gpt-tiny", "ours-sharding3", "torch-fsdp2", 1.25),
    ("gpt-tiny", "ours-sharding3", "deepspeed-zero3", 1.25),
    ("gpt-tiny", "ours-pp", "torch-pipelining", 1.25),
    ("gpt-tiny", "ours-pp-split", "torch-pipelining", 1.25),
    ("gpt-tiny", "ours-mp", "torch-dtensor", 1.25),
    ("mlp", _DATA_PARALLEL, "paddle-blas", 2.0),
    ("mlp", "ours-mp", _EAGER_TORCH, 1.15),
    ("llama-tiny", _DATA_PARALLEL, "paddle-blas", 1.5),
    ("resnet18", _DATA_PARALLEL, "paddle-blas", 1.5),
]
PEAK_SHARES = {"gpt-tiny": (_OURS, 0.72), "gpt-768": (_OURS, 0.70)}  # of the matmul peak
