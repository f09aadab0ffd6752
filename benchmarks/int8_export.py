"""The speed of a `qat` export against the dense one, on one thread.

    python benchmarks/int8_export.py [--models resnet50 mlp] [--rounds 7]

Each figure is the dense export's time divided by another program's, both the best of the rounds in process CPU time.
The programs take turns. In Paddle Inference, dense has the faster of oneDNN on and off, and the others have the default
Config. With paddle2onnx 1.3.1 and onnxruntime, the .qdq.pdmodel program runs in ONNX Runtime, against the same base.
"""

import argparse
import contextlib
import importlib.util
import io
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.vision import models

from autostrategy import auto

CPUINFO = Path("/proc/cpuinfo")
HAS_VNNI = CPUINFO.exists() and "vnni" in CPUINFO.read_text()
HAS_ONNX = all(map(importlib.util.find_spec, ("paddle2onnx", "onnxruntime")))


def mlp():
    return nn.Sequential(*[layer for _ in range(6) for layer in (nn.Linear(2048, 2048), nn.ReLU())])


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(768, 12, 3072, activation="gelu"), 2)


MODELS = {
    "resnet18": (models.resnet18, (4, 3, 224, 224)),
    "resnet50": (models.resnet50, (4, 3, 224, 224)),
    "mobilenet_v2": (models.mobilenet_v2, (4, 3, 224, 224)),
    "mlp": (mlp, (256, 2048)),
    "encoder": (encoder, (4, 128, 768)),
}


def export(build, x, prefix, strategy):
    paddle.seed(0)
    model = build()
    optimizer = paddle.optimizer.SGD(1e-6, parameters=model.parameters())
    engine = auto.Engine(model, lambda output, _: output.mean(), optimizer, strategy=strategy)
    engine.step(x[:2], np.zeros(2, "int64"))
    with contextlib.redirect_stdout(io.StringIO()):
        engine.save(prefix, training=False)


def in_paddle(prefix, suffix, x, onednn=True):
    config = paddle.inference.Config(f"{prefix}{suffix}", f"{prefix}.pdiparams")
    config.disable_glog_info()
    if not onednn:
        config.disable_onednn()
    return partial(paddle.inference.create_predictor(config).run, [paddle.to_tensor(x)])


def in_onnx(prefix, x):
    import onnxruntime
    import paddle2onnx

    model = paddle2onnx.export(f"{prefix}.qdq.pdmodel", f"{prefix}.pdiparams", opset_version=13, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if not HAS_VNNI:
        options.add_session_config_entry("session.x64quantprecision", "1")  # or its sums saturate
    session = onnxruntime.InferenceSession(model, options)
    return partial(session.run, None, {session.get_inputs()[0].name: x})


def best_times(runs, rounds):
    times = dict.fromkeys(runs, np.inf)
    for _ in range(rounds + 1):
        for name, run in runs.items():
            start = time.process_time()
            run()
            times[name] = min(times[name], time.process_time() - start)
    return times


def measure(name, rounds):
    build, shape = MODELS[name]
    x = np.random.default_rng(0).normal(size=shape).astype("float32")
    with tempfile.TemporaryDirectory() as folder:
        dense, int8 = Path(folder, "dense"), Path(folder, "int8")
        export(build, x, dense, {})
        export(build, x, int8, {"qat": {"enable": True}})
        runs = {
            "dense": in_paddle(dense, ".json", x),
            "plain": in_paddle(dense, ".json", x, onednn=False),
            ".onednn.pdmodel": in_paddle(int8, ".onednn.pdmodel", x),
            ".json": in_paddle(int8, ".json", x),
        }
        times = best_times(runs | ({".qdq.pdmodel": in_onnx(int8, x)} if HAS_ONNX else {}), rounds)
    base = min(times.pop("dense"), times.pop("plain"))
    ratios = "".join(f"  {suffix} {base / seconds:.2f}x" for suffix, seconds in times.items())
    print(f"{name:<14}dense {1000 * base:6.1f} ms{ratios}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print("VNNI:", "yes" if HAS_VNNI else "not found")
    for each in arguments.models:
        measure(each, arguments.rounds)
