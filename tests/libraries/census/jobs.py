"""Runs cases in a job for each library and number of ranks, and goes on in a new job after a crash or a hang."""

import json
import os
import sys
import tempfile
import time
from dataclasses import replace
from itertools import product
from pathlib import Path

from autostrategy.launch.local import Job, launcher_command, launcher_environment
from census.layouts import LAYOUTS, REFERENCE
from census.models import MODELS
from census.worker import Result

TIMEOUT = 300  # seconds for one case
WORKER = "import pathlib, sys; from census.worker import work; work(pathlib.Path(sys.argv[1]))"


def run(models, layouts, timeout=TIMEOUT):
    """Yields a Result for each model in each layout for it. Libraries patch Paddle, so no two share a process."""
    alone = [layout for layout in layouts if LAYOUTS[layout].ranks == 1]
    launched = [layout for layout in layouts if layout not in alone]
    for library in dict.fromkeys(MODELS[name].library for name in models):
        names, ready = [name for name in models if MODELS[name].library == library], []
        with tempfile.TemporaryDirectory(prefix="autostrategy-census-") as references:
            first = [REFERENCE] if launched else []
            for result in _jobs(product(names, first + alone), 1, references, timeout):
                if result.layout != REFERENCE:
                    yield result
                elif result.passed:
                    ready.append(result.model)
                else:
                    summary = f"eager Paddle failed: {result.summary}"
                    yield from (replace(result, layout=layout, summary=summary) for layout in launched)
            for ranks in sorted({LAYOUTS[layout].ranks for layout in launched}):
                cases = product(ready, [layout for layout in launched if LAYOUTS[layout].ranks == ranks])
                yield from _jobs((case for case in cases if applies(*case)), ranks, references, timeout)


def applies(name, layout):
    return not LAYOUTS[layout].kinds or MODELS[name].kind in LAYOUTS[layout].kinds


def _jobs(cases, ranks, references, timeout):
    cases = list(cases)
    while cases:
        for result in _job(list(cases), ranks, references, timeout):
            cases.pop(0)
            yield result


def _job(cases, ranks, references, timeout):
    """Yields results until the job breaks, and always at least one."""
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    environment = launcher_environment({"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "CENSUS_REFERENCES": references})
    with tempfile.TemporaryDirectory(prefix="autostrategy-census-") as name:
        folder, argv = Path(name), ["-c", WORKER, name]
        (folder / "cases.json").write_text(json.dumps(cases))
        job = Job(launcher_command(argv, ranks, folder) if ranks > 1 else [sys.executable, *argv], environment, folder)
        try:
            for index, case in enumerate(cases):
                deadline = time.monotonic() + timeout
                while len(Result.read_all(folder, index)) < ranks and job.running() and time.monotonic() < deadline:
                    time.sleep(0.05)
                results = Result.read_all(folder, index)
                failures = [result for result in results if not result.passed]
                if len(results) < ranks:
                    yield failures[0] if failures else _broken(job, case, ranks, timeout)
                    return
                yield (failures or results)[0]
                if len({result.passed or result.summary for result in results}) > 1:
                    return
        finally:
            job.stop()


def _broken(job, case, ranks, timeout):
    logs = [job.read(f"workerlog.{rank}") for rank in range(ranks)] if ranks > 1 else [job.read("launcher.log")]
    summary = f"no result in {timeout:g} s" if job.running() else f"crashed with status {job.process.returncode}"
    return Result(
        *case, False, summary, "\n".join(f"--- rank {rank} ---\n{log[-4000:]}" for rank, log in enumerate(logs))
    )
