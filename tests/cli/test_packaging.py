"""The package works away from the checkout, and keeps to its own rules."""

import configparser
import importlib.metadata
import json
import os
import re
import shutil
import site
import subprocess
import sys
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from paths import ROOT

from autostrategy import auto

FOLDERS = {"autostrategy": "autostrategy", "passes": "autostrategy_passes", "configs": "autostrategy_configs"}


def test_a_wheel_holds_every_file_and_runs_elsewhere(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    expected = {
        f"{package}/{path.relative_to(source / folder)}"
        for folder, package in FOLDERS.items()
        for path in (source / folder).rglob("*.*")
    }
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True, timeout=300)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert expected - set(wheel.namelist()) == set()
        wheel.extractall(installed)
    # -S leaves out the hook of an editable install, so only the wheel's copy can be imported.
    path = os.pathsep.join([str(installed), *site.getsitepackages()])
    program = (
        "import site; site.USER_SITE = ''; from autostrategy.cli import main;"
        "main(['dry-run', 'demo', '--model', 'mlp', '--json', '--html', 'report.html'])"
    )
    done = subprocess.run(
        [sys.executable, "-S", "-c", program],
        env=os.environ | {"PYTHONPATH": path},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert "differentiate" in [item["name"] for item in json.loads(done.stdout)["passes"]]
    assert "<canvas" in (tmp_path / "report.html").read_text(encoding="utf-8")


def setup_option(name):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    return setup["options"][name]


@pytest.mark.parametrize("name", ["numba", "llvmlite"])
def test_a_compiler_is_capped_at_the_minor_version_that_is_tested(name):
    requirements = map(Requirement, setup_option("install_requires").split())
    (allowed,) = [each.specifier for each in requirements if each.name == name]
    tested = Version(importlib.metadata.version(name))
    assert tested in allowed
    assert not any(f"{tested.major}.{tested.minor + step}" in allowed for step in (-1, 1))
    for page in ("README.md", "docs/limits.md"):
        assert f"{name} {tested.major}.{tested.minor}" in (ROOT / page).read_text()


def test_the_stated_pythons_are_those_that_paddle_and_the_compilers_support():
    (paddle,) = set(importlib.metadata.packages_distributions()["paddle"])
    classifiers = [
        set(importlib.metadata.metadata(name).get_all("Classifier")) for name in (paddle, "numba", "llvmlite")
    ]
    pythons = [f"3.{minor}" for minor in range(30)]
    supported = [
        each for each in pythons if f"Programming Language :: Python :: {each}" in set.intersection(*classifiers)
    ]
    assert list(SpecifierSet(setup_option("python_requires")).filter(pythons)) == supported
    for page in ("README.md", "docs/limits.md"):
        assert f"Python {supported[0]} to {supported[-1]}" in (ROOT / page).read_text()


def test_private_paddle_names_stay_in_the_backend():
    private = re.compile(
        r"paddle\.(base|core|framework|pir\.core)\b|_C_ops|_pir_ops|paddle\.(\w+\.)*_[a-z]|"
        r"from paddle\S* import (.*, )?(base|core|framework|_\w+)\b|\.get_tensor\(|\._share_|\._slice\("
    )
    files = [*(ROOT / "autostrategy").rglob("*.py"), *(ROOT / "passes").rglob("*.py")]
    assert [str(file) for file in files if "backend" not in file.parts and private.search(file.read_text())] == []


def test_every_public_name_exists_and_is_listed_in_the_manual():
    manual = (ROOT / "docs" / "interface.md").read_text()
    assert [name for name in auto.__all__ if getattr(auto, name) is None or f"`{name}" not in manual] == []


def test_paddle_is_imported_in_silence_after_any_part_of_the_package():
    done = subprocess.run([sys.executable, "-c", "import autostrategy, paddle"], capture_output=True, timeout=120)
    assert done.returncode == 0 and b"No ccache found" not in done.stderr


def test_a_strategy_needs_no_paddle():
    program = "import sys; from autostrategy import auto; auto.Strategy('dp'); print('paddle' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60).stdout == "False\n"
    )
