"""GFLOP/s of our products and convolutions on one thread, beside the libraries that come with Paddle and NumPy.

It shows whether our own loops still deserve their place on this processor. Rows take turns, and the best turn counts.
A convolution is counted as a direct one. oneDNN's time includes converting to the layouts of its choice and back.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
import math
import time
from functools import partial
from unittest import mock

import numpy as np

from autostrategy.kernels import blas, convolution, onednn, onednn_convolution, unfolding
from autostrategy.kernels.views import FLOAT32, bfloat16
from autostrategy.kernels.windows import Window
from autostrategy.utils.blas import tune

# The rows, inputs and outputs of linear layers.
LAYERS = [(1024, 256, 1024), (1024, 768, 3072), (1024, 3072, 768), (1024, 576, 1536), (16, 2048, 2048)]
# Samples, channels, filters, the side of the image, taps and stride: those of ResNet-18 and of MobileNet.
CONVOLUTIONS = [
    (8, 3, 64, 128, 7, 2),
    (8, 64, 64, 32, 3, 1),
    (8, 64, 128, 32, 3, 2),
    (8, 128, 128, 16, 3, 1),
    (8, 256, 256, 8, 3, 1),
    (8, 512, 512, 4, 3, 1),
    (4, 24, 144, 56, 1, 1),
    (4, 576, 96, 14, 1, 1),
]


def random(shape, dtype=FLOAT32):
    return np.random.default_rng(0).standard_normal(shape, FLOAT32).astype(dtype)


def by(library, *given):
    """`blas.gemm` with its choice made for it."""
    with (
        mock.patch.object(blas, "uses_mkl", lambda: library == "mkl"),
        mock.patch.object(blas, "is_native", lambda *_: library == "onednn"),
    ):
        blas.gemm(*given)


def products(rows, inputs, outputs):
    """For each way to compute them, a layer's three products."""

    def operands(dtype):
        x, w, y = (random(shape, dtype) for shape in ((rows, inputs), (inputs, outputs), (rows, outputs)))
        return [(y.copy(), x, w, False, False), (x.copy(), y, w, False, True), (w.copy(), x, y, True, False)]

    def by_numpy(out, a, b, trans_a, trans_b):
        np.matmul(a.T if trans_a else a, b.T if trans_b else b, out=out)

    ways = {"ours": (partial(by, "own"), FLOAT32), "NumPy": (by_numpy, FLOAT32)}
    ways |= {"MKL": (partial(by, "mkl"), FLOAT32)} if blas.available() else {}
    ways |= {"oneDNN": (partial(by, "onednn"), FLOAT32)} if onednn.library() else {}
    ways |= {"ours, bfloat16": (partial(by, "own"), bfloat16())}
    ways |= {"oneDNN, bfloat16": (partial(by, "onednn"), bfloat16())} if onednn.has_bfloat16() else {}
    return {name: [partial(way, *each) for each in operands(dtype)] for name, (way, dtype) in ways.items()}


def convolutions(samples, channels, filters, side, taps, stride):
    shapes = (
        (samples, channels, side, side),
        (filters, channels, taps, taps),
        (samples, filters, side // stride, side // stride),
    )
    window = Window((stride, stride), (taps // 2, taps // 2))

    def calls(method, dtype=FLOAT32):
        x, w, y = (random(shape, dtype) for shape in shapes)
        return [
            partial(method.convolution, y.copy(), x, w, window),
            partial(method.convolution_input_grad, x.copy(), y, w, window),
            partial(method.convolution_weight_grad, w.copy(), x, y, window),
        ]

    ways = {"ours": calls(convolution), "ours, unfolded": calls(unfolding)}
    ways |= {"oneDNN": calls(onednn_convolution)} if onednn.library() else {}
    return ways | ({"oneDNN, bfloat16": calls(onednn_convolution, bfloat16())} if onednn.has_bfloat16() else {})


def table(title, cases, rounds):
    """`cases` are a name, the FLOPs of each call, and each way's calls."""
    for number, (name, flops, ways) in enumerate(cases):
        if number == 0:
            print(f"\n| {title} | {' | '.join(ways)} |\n|{' --- |' * (1 + len(ways))}")
        best = {call: math.inf for calls in ways.values() for call in calls}
        for call in [*best] * (rounds + 1):
            start = time.thread_time()
            call()
            best[call] = min(best[call], time.thread_time() - start)
        rates = (", ".join(f"{flops / best[call] / 1e9:.0f}" for call in calls) for calls in ways.values())
        print(f"| {name} | {' | '.join(rates)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=("products", "convolutions"))
    options = parser.parse_args()
    tune()
    print("Each cell has forward, the input's gradient and the weight's gradient.")
    if options.only != "convolutions":
        layers = ((" x ".join(map(str, each)), 2 * math.prod(each), products(*each)) for each in LAYERS)
        table("rows, inputs, outputs", layers, options.rounds)
    if options.only != "products":
        cases = (
            (
                f"{c} to {k} at {side}, {taps} x {taps} / {stride}",
                2 * n * c * k * (side // stride * taps) ** 2,
                convolutions(n, c, k, side, taps, stride),
            )
            for n, c, k, side, taps, stride in CONVOLUTIONS
        )
        table("convolution", cases, options.rounds)


if __name__ == "__main__":
    main()
