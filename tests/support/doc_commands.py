"""Running the manual's commands, or where that would take too long, giving them to their real parsers."""

import argparse
import configparser
import importlib.util
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from paddle.distributed.launch.context import args_envs
from paths import ROOT

from autostrategy import auto

LAUNCHER = ["-m", "paddle.distributed.launch"]
LIBRARY_EXAMPLES = ("examples/smollm2/", "examples/detector/")  # only the libraries' environment can import these
_PLACEHOLDER = re.compile(r"[A-Z]+|\[.*|.*….*|[A-Z]+\.\.\.")


def is_synopsis(snippet):
    """Like `autostrategy export CHECKPOINT OUT`, or its name alone. Only a sentence may hold one."""
    words = snippet.text.split()
    is_name = words[0] == "autostrategy" and len(words) == 2
    return snippet.language == "span" and (is_name or any(map(_PLACEHOLDER.fullmatch, words)))


class Shell:
    """`command` is the fixture of that name. The working directory has the files that the manual speaks of."""

    def __init__(self, command, pytest_parser):
        self._command, self._pytest_parser = command, pytest_parser

    def run(self, line, synopsis=False):
        words = shlex.split(line, comments=True)
        while re.match(r"[A-Z_]+=", words[0]):
            del words[0]
        if words[:3] == ["python", "-m", "autostrategy"]:
            del words[:2]
        self._is_synopsis = synopsis
        program = getattr(self, f"_{Path(words[0]).name}", None)
        assert program, f"tests/support/doc_commands.py does not know how to run {words[0]}"
        program(words[1:])

    def _autostrategy(self, args):
        if self._is_synopsis:
            _assert_options_exist(args, self._command(*(arg for arg in args[:1] if arg != "…"), "--help"))
            return
        args, out = (args[:-2], args[-1]) if ">" in args else (args, None)
        if "--nproc" in args:  # launches are slow, so only those of the README are made
            args[args.index("--nproc") + 1] = "1"
        printed = self._command(*args)
        assert printed.strip()
        if out:
            Path(out).write_text(printed)
            assert auto.Strategy(out).changed()

    def _python(self, args):
        if args[:2] == LAUNCHER:
            count = ["2" if arg == "N" else arg for arg in args[2:]] if self._is_synopsis else args[2:]
            with patch.object(sys, "argv", ["launch", *count]):
                known, unknown = args_envs.parse_args()
            assert unknown == []
            args = [known.training_script, *known.training_script_args]
        if args[0] == "-m":
            assert importlib.util.find_spec(args[1])
        elif args[0].startswith(LIBRARY_EXAMPLES):
            _assert_options_exist(args, (ROOT / args[0]).read_text())
            assert all((ROOT / arg).exists() for arg in args if arg.startswith("examples/"))
        elif Path(args[0]).exists():
            runpy.run_path(args[0], run_name="__main__")
        else:
            (script,) = [path for folder in (ROOT, ROOT / "examples/distilgpt2") if (path := folder / args[0]).exists()]
            if self._is_synopsis:
                _assert_options_exist(args, script.read_text())
            else:
                _parse(script, args[1:])

    def _mpirun(self, args):
        self._python(args[args.index("python") + 1 :])

    _srun = _mpirun

    def _torchrun(self, args):
        self._python(args[-1:])

    def _make(self, args):
        printed = subprocess.run(["make", "--dry-run", *args], cwd=ROOT, capture_output=True, text=True, timeout=20)
        assert printed.returncode == 0, printed.stderr
        for script in re.findall(r"\S+\.py\b", printed.stdout):
            assert (ROOT / script).exists()
        for line in re.findall(r"/autostrategy (.*)", printed.stdout):
            name, preset, *options = line.split()
            self._command("check", preset)
            _assert_options_exist(options, self._command(name, "--help"))

    def _pytest(self, args):
        known, unknown = self._pytest_parser.parse_known_and_unknown_args(args)
        assert unknown == [] and all((ROOT / path).exists() for path in known.file_or_dir)

    def _pip(self, args):
        setup = configparser.ConfigParser()
        setup.read(ROOT / "setup.cfg")
        extras = re.fullmatch(r"install \.\[(.*)\]", " ".join(args))[1]
        assert set(extras.split(",")) <= set(setup["options.extras_require"])

    def _source(self, args):
        venvs = re.findall(r"^\w*VENV \?= (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)
        assert args in [[f"{venv}/bin/activate"] for venv in venvs]


def _assert_options_exist(args, text):
    assert set(re.findall(r"--[\w-]+", " ".join(args))) <= set(re.findall(r"--[\w-]+", text))


class _Parsed(BaseException):
    pass


def _parse(script, args):
    """Run a script until its parser has taken the arguments."""
    parse_args = argparse.ArgumentParser.parse_args
    assert "parse_args" in script.read_text(), f"{script} has no parser to stop at"

    def stop(parser):
        options = parse_args(parser)
        # The benchmarks check their parts afterwards, against those that their help lists.
        assert set(getattr(options, "parts", ())) <= set(re.findall(r"\w+", parser.format_help()))
        for value in vars(options).values():
            if str(value).endswith(".yaml"):
                auto.Strategy(script.with_name(value))
        raise _Parsed

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(argparse.ArgumentParser, "parse_args", stop)
        patched.setattr(sys, "argv", [str(script), *args])
        patched.syspath_prepend(script.parent)
        siblings = {path.stem for path in script.parent.glob("*.py")} - set(sys.modules)
        try:
            with pytest.raises(_Parsed):
                runpy.run_path(str(script), run_name="__main__")
        finally:
            for name in siblings:
                sys.modules.pop(name, None)
