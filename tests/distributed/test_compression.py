"""Compression gives the same result under every layout, and after a resume on another."""

import numpy as np
import pytest
from cases import as_tests
from workers.compression import BATCHES, RECIPES, engine_for, trained


@pytest.fixture(scope="module", autouse=True)
def one_device(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compression")
    for recipe in RECIPES:
        engine = engine_for(recipe, {})
        first = engine.step(*BATCHES[0])
        engine.save(folder / recipe)
        losses, weights = trained(engine, BATCHES[1:])
        np.savez(folder / f"{recipe}.npz", losses=[first, *losses], **weights)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMPRESSION_EXPECTED", str(folder))
        yield


test_on_ranks = as_tests("compression")
