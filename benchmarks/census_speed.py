"""Seconds per update of each model of the census at a realistic size, as `real_models.py` measures them.

Run it alone, with the Python of the environment that `make libraries-setup` builds. Libraries patch Paddle, so each has
a process of its own. Models of images are trained with Momentum, and the others with AdamW.
"""

import os

os.environ["CENSUS_SIZE"] = "realistic"

import argparse
import multiprocessing
import statistics
import warnings
from concurrent.futures import ProcessPoolExecutor

import real_models  # which puts the census on the path

# isort: split
from census.models import MODELS


def workload(name):
    model = MODELS[name]

    def build():
        layer, optimizer, compute_loss = model.build()
        has_images = model.kind in ("classification", "detection", "segmentation")
        return layer, optimizer if has_images else real_models.adamw(layer), compute_loss

    return real_models.Workload(build, model.batch)


def work(task, name, options):
    warnings.simplefilter("ignore")
    return task(name, workload(name), options)


def main():
    parser = argparse.ArgumentParser(description=__doc__, parents=[real_models.OPTIONS])
    parser.add_argument("models", nargs="*", default=list(MODELS))
    options = parser.parse_args()
    task, ratios = real_models.task_for(options), []
    for library in dict.fromkeys(MODELS[name].library for name in options.models):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for name in (name for name in options.models if MODELS[name].library == library):
                ratios.append(pool.submit(work, task, name, options).result())
    for row in ratios[0] or ():
        found = sorted(each[row] for each in ratios)
        print(f"{row}: the median is {statistics.median(found):.2f}, from {found[0]:.2f} to {found[-1]:.2f}")


if __name__ == "__main__":
    main()
