import pytest

from autostrategy.kernels import blas, onednn, threads


@pytest.fixture(params=[1, 3], ids=["1 thread", "3 threads"])
def any_threads(request, monkeypatch):
    monkeypatch.setattr(threads, "_GRAIN", 1)
    threads.set_threads(request.param)
    yield
    threads.set_threads(1)


@pytest.fixture(params=["own", "mkl", "onednn"])
def any_blas(request, monkeypatch):
    if request.param != "own" and not (blas.available() and onednn.library()):
        pytest.skip("this Paddle ships no MKL and oneDNN")
    monkeypatch.setattr(blas, "is_native", lambda *_: request.param == "onednn")
    monkeypatch.setattr(blas, "uses_mkl", lambda: request.param == "mkl")
