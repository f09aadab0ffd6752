"""`autostrategy check`, and what all commands share."""

import subprocess
import sys
from pathlib import Path

import pytest

from autostrategy import __version__, cli, errors
from autostrategy.cli import check, common


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("good.yaml").write_text("sharding: {enable: true, stage: 2}\n")
    Path("bad.yaml").write_text("amp:\n  level: '[bold]x[/bold]'\n")

    def run(*args):
        with pytest.raises(SystemExit) as caught:
            cli.main(args)
        return (caught.value.code, *capsys.readouterr())

    return run


def test_a_good_file(run):
    assert run("check", "good.yaml") == (0, "good.yaml: ok\n", "")


def test_every_file_is_checked_and_errors_are_plain_text(run):
    status, out, err = run("check", "bad.yaml", "absent.yaml", "good.yaml")
    assert (status, out) == (2, "good.yaml: ok\n")
    first, second = err.splitlines()
    assert first == 'bad.yaml:2: amp.level: expected one of o1, o2, o3, got "[bold]x[/bold]"'
    assert second.startswith("absent.yaml: no such file")


def test_set_applies_before_the_rules(run):
    Path("offload.yaml").write_text("offload: {optimizer: {device: cpu}}\n")
    assert run("check", "offload.yaml")[0] == 2
    assert run("check", "offload.yaml", "--set", "sharding.enable=true")[0] == 0


def test_a_bad_set_names_the_flag(run):
    message = '--set amp.levle=2: amp.levle: unknown field; did you mean "level"?\n'
    assert run("check", "good.yaml", "--set", "amp.levle=2") == (2, "", message)


def test_usage(run):
    assert run("--version") == (0, f"autostrategy {__version__}\n", "")
    assert "Validate strategy files" in run("--help")[1]
    assert run("check")[0] == run("chekc")[0] == 2


@pytest.mark.parametrize("kind", [errors.StrategyError, errors.ModelError, errors.CheckpointError])
def test_bad_input_exits_with_2_and_no_traceback(kind, run, monkeypatch):
    def command():
        raise kind("[red]no[/red]")

    monkeypatch.setattr(check, "check", command)
    assert run("check") == (2, "", "[red]no[/red]\n")


def test_without_paddle_a_command_says_what_to_install(monkeypatch, capsys):
    common.require_paddle()
    monkeypatch.setitem(sys.modules, "paddle", None)
    with pytest.raises(SystemExit) as caught:
        common.require_paddle()
    assert caught.value.code == 2
    assert "its cpu or its gpu extra" in capsys.readouterr().err


def test_check_imports_nothing_heavy(run):
    command = [sys.executable, "-X", "importtime", "-m", "autostrategy", "check", "good.yaml"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in result.stderr.splitlines()}
    assert result.stdout == "good.yaml: ok\n"
    assert "pydantic" in imported
    assert not imported & {"paddle", "numpy", "numba"}
