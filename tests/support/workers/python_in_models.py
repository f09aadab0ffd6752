"""Guards and eager regions on two ranks."""

from cases import case, run_cases
from parity import sharded
from python_models import MODELS, assert_trains_as_eager

DIVISIBLE = [name for name, model in MODELS.items() if model.divisible]
UNDIVIDED = [name for name in MODELS if name not in ("ChangedState", "Annealed")]
LAYOUTS = {
    "dp": ({"dp_optimization": {"enable": True}}, DIVISIBLE[::2]),
    "stage3": ({**sharded(3, enable_overlap=True), "recompute": {"enable": True}}, DIVISIBLE),
    "mp": ({"mesh": {"mp": 2}}, UNDIVIDED),
    "pp": ({"mesh": {"pp": 2}}, [name for name in UNDIVIDED if name not in DIVISIBLE]),
    "1f1b": ({"mesh": {"pp": 2}, "pipeline": {"accumulate_steps": 4}}, DIVISIBLE),
}


@case(2, **{f"{layout}-{name}": (name, strategy) for layout, (strategy, names) in LAYOUTS.items() for name in names})
def trains_as_eager(name, strategy):
    assert_trains_as_eager(MODELS[name], {**strategy, "timeout": 60}, updates=5)


if __name__ == "__main__":
    run_cases()
