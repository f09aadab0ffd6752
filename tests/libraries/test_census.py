"""Library models train to eager Paddle's weights. CENSUS_MODELS and CENSUS_LAYOUTS choose as run_census.py does."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from itertools import product
from multiprocessing.pool import ThreadPool

import manual
import pytest
from census import jobs
from census.layouts import FLOPS, LAYOUTS
from census.models import MODELS
from census.reference import Reference, train_eagerly
from run_census import selected

NAMES = selected(os.environ.get("CENSUS_MODELS", "").split() or ["dozen"])
LAYOUT_NAMES = os.environ.get("CENSUS_LAYOUTS", "").split() or list(LAYOUTS)
LEAST_COMPILED = {"dense language": 1.0, "classification": 1.0, "detection": 0.9}
OWN_BACKWARD = {"reformer"}  # its blocks run inside one PyLayer
ONE_REGION = {"pinn", "spinn"}  # their losses differentiate the whole model twice

pytestmark = pytest.mark.timeout(0)  # each case has its own, and the first test waits for them all


@pytest.fixture(scope="module")
def results():
    def of_library(library):
        return list(jobs.run([name for name in NAMES if MODELS[name].library == library], LAYOUT_NAMES))

    # Two libraries at once, since most cases have one rank and would leave a core idle.
    with ThreadPool(2) as pool:
        found = pool.map(of_library, dict.fromkeys(MODELS[name].library for name in NAMES), chunksize=1)
    return {(result.model, result.layout): result for results in found for result in results}


@pytest.mark.parametrize(("name", "layout"), [case for case in product(NAMES, LAYOUT_NAMES) if jobs.applies(*case)])
def test_a_library_model(results, name, layout):
    result = results[name, layout]
    if layout == "pp2" and name in ONE_REGION:
        assert "an eager region stays on one stage" in result.summary
    elif not result.passed:
        pytest.fail(f"{result.summary}\n{result.details}", pytrace=False)
    if layout == FLOPS and name not in OWN_BACKWARD:
        assert LEAST_COMPILED.get(MODELS[name].kind, 0.0) <= result.compiled <= 1.0


def test_the_comparison_sees_one_weight_that_moved_three_percent_too_far():
    reference, found = Reference(MODELS["db"]), train_eagerly(MODELS["db"])
    assert reference.check(found) < 1
    key = "laterals.0.weight"
    with pytest.raises(AssertionError, match=f"{key} is off"):
        reference.check(replace(found, end=found.end | {key: found.start[key] + 1.03 * found.change(key)}))


def test_the_library_model_of_the_readme_learns(tmp_path):
    (script,) = manual.library_blocks()
    (strategy,) = [block for block in manual.blocks("yaml", pages=[manual.README]) if block.file == "strategy.yaml"]
    # Fusion's kernels take a minute to compile, and the census has this model fused.
    (tmp_path / strategy.file).write_text(re.sub(r"fused_passes:.*", "", strategy.text))
    (tmp_path / "train.py").write_text(script.text)
    done = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    first, *_, last = map(float, re.findall(r"  loss (\S+)", done.stdout + done.stderr))
    assert last < first / 10
