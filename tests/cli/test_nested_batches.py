"""The commands take a script that has `compute_loss` and nested batches."""

import pytest
from launching import WORKERS

from autostrategy.cli import main


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["dry-run", "dp", "--world-size", "2"], "concat"),
        (["verify", "gradient_merge"], "verified:"),
        (["plan", "--world-size", "2", "--cluster", "a100"], "dp"),
    ],
)
def test_a_command_runs_the_script(command, said, capsys):
    with pytest.raises(SystemExit) as stop:
        main([*command, "--script", str(WORKERS / "nests_script.py")])
    printed = "".join(capsys.readouterr())
    assert not stop.value.code, printed
    assert said in printed
