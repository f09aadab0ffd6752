"""The commands take a script whose model has guards and eager regions."""

import pytest
from launching import WORKERS

SCRIPT = ["--script", WORKERS / "python_script.py", "--"]


@pytest.mark.parametrize("name", ["Counter", "Iterator", "LayerDrop", "Hosted", "FirstCall", "CarriesTensor"])
def test_verify_starts_both_sides_from_the_same_python_state(command, name):
    assert "verified:" in command("verify", "recompute", *SCRIPT, name)


def test_a_plan_keeps_a_region_on_one_stage(command):
    assert "mesh" in command("plan", "--world-size", 4, "--cluster", "a100", *SCRIPT, "Experts")
