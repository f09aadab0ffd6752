"""Every block and command of the manual, in a folder with the README's train.py. docs/testing.md says how far."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import manual
import numpy as np
import paddle
import pytest
from doc_commands import LAUNCHER, Shell, is_synopsis
from launching import run_ranks
from manual import PAGES, README, blocks
from paddle import nn
from parity import Task, adamw, features
from paths import FIXTURES, ROOT
from planning import cluster
from runs import engine_for
from safetensors import safe_open

from autostrategy import auto
from autostrategy.cli.common import fewest_ranks
from autostrategy.compiler import pass_manager
from autostrategy.cost.cluster import read_cluster
from autostrategy.cost.model import CostModel
from autostrategy.models import MODELS
from autostrategy.planner import machine

TASK = Task(lambda: nn.Sequential(nn.Linear(784, 8), nn.ReLU(), nn.Linear(8, 5)), features(784))
# Shallow or narrow models under the bundled names, so that the commands run as they are written.
SMALL_MODELS = {
    "gpt-tiny": replace(MODELS["gpt-tiny"], width=32, layers=2, batch_size=8, seq_len=8),
    "moe-tiny": replace(MODELS["moe-tiny"], layers=1),
    "gpt2": replace(MODELS["gpt2"], layers=2),
    "gpt3-175b": replace(MODELS["gpt3-175b"], layers=5),
    "resnet18": replace(MODELS["mlp"], width=8, layers=2),
}
LAUNCHES = [each for each in manual.commands() if each.page == README and re.search("--nproc.* train.py", each.text)]


class LanguageModel(nn.Embedding):
    def __init__(self):
        super().__init__(5, 5)

    def forward(self, input_ids, attention_mask, labels):
        return nn.functional.cross_entropy(super().forward(input_ids) * attention_mask.unsqueeze(-1), labels)


def each_of(snippets):
    return pytest.mark.parametrize("snippet", snippets, ids=str)


@pytest.fixture(scope="module")
def given_files(tmp_path_factory):
    """The files that the manual takes the reader to have."""
    folder = tmp_path_factory.mktemp("given")
    shutil.copy(FIXTURES / "foreign/deepspeed.json", folder / "ds_config.json")
    (folder / "common.yaml").write_text("sharding: {enable: true}")
    engine = engine_for(TASK, {}, adamw)
    engine.step(*TASK.batches([4])[0])
    for checkpoint in ("output/model", "run"):
        engine.save(folder / checkpoint)
    return folder


@pytest.fixture
def reader(snippet, given_files, tmp_path, monkeypatch):
    """Work in the reader's folder, which also has the named blocks of the README and of the snippet's page."""
    monkeypatch.chdir(shutil.copytree(given_files, tmp_path / "project"))
    (tmp_path / "cluster.yaml").write_text("mesh: {dp: 2}")
    for block in blocks(pages=[README, snippet.page]):
        if block.file:
            Path(block.file).write_text(block.text)
    for name, small in SMALL_MODELS.items():
        monkeypatch.setitem(MODELS, name, small)
    monkeypatch.setattr(machine, "local_cost_model", lambda *_: CostModel(read_cluster(cluster(), "cluster")))
    built_in = {
        name: cls for name, cls in pass_manager.known_passes().items() if cls.__module__.startswith("autostrategy")
    }
    monkeypatch.setattr(pass_manager, "_registered", built_in)


@each_of(blocks())
def test_a_block_is_of_a_kind_that_is_tested_or_is_output(snippet):
    assert snippet.language in ("sh", "yaml", "python", "json", "diff", "text"), "name its language; output is text"
    if snippet.language == "text":
        assert not any(map(manual.COMMAND.match, snippet.text.splitlines())), "commands belong in an sh block"


@each_of(blocks("yaml"))
def test_a_strategy_loads_and_compiles(snippet, reader, command):
    Path("block.yaml").write_text(snippet.text)
    ranks = max(fewest_ranks(strategy := auto.Strategy("block.yaml")), 2)
    model = "moe-tiny" if strategy.mesh.ep > 1 else "gpt-tiny" if ranks <= 8 else "gpt3-175b"
    report = json.loads(command("dry-run", "block.yaml", "--world-size", ranks, "--model", model, "--json"))
    assert report["ranks"][0]["peak_bytes"] > 0


@each_of([each for each in manual.commands() if each not in LAUNCHES])
def test_a_command_runs_or_parses(snippet, reader, command, pytestconfig):
    Shell(command, pytestconfig._parser).run(snippet.text, is_synopsis(snippet))


@each_of(LAUNCHES)
def test_a_launch_of_the_readme_works_on_two_ranks(snippet, reader):
    program, *args = shlex.split(snippet.text, comments=True)
    if program == "autostrategy":
        done = subprocess.run([sys.executable, "-m", program, *args], capture_output=True, text=True, timeout=300)
        assert done.returncode == 0 and "match" in done.stdout, done.stdout + done.stderr
    else:
        assert args == [*LAUNCHER, "--nproc_per_node", "2", "train.py"]
        log = run_ranks(Path("train.py").resolve(), 2, timeout=300).logs[0]  # the same, kept on loopback
        first, *_, last = map(float, re.findall(r"loss (\S+)", log))
        assert last < first / 2


# tests/libraries/test_census.py runs the blocks that need a model library, in the environment that has one.
PYTHON = [block for block in blocks("python") if block not in manual.library_blocks()]


@each_of([block for block in PYTHON if "self." not in block.text or "class " in block.text])
def test_python_runs(snippet, reader):
    """With a model, its data, and an engine under the last strategy that the page has shown."""
    shown = [block for block in blocks("yaml", pages=[snippet.page]) if block.line < snippet.line]
    strategy = {}
    if "engine = " not in snippet.text and shown and "nvme_path" not in shown[-1].text:
        Path("shown.yaml").write_text(shown[-1].text)
        strategy = "shown.yaml"
    ((inputs, labels),) = TASK.batches([64])
    labels, model = labels[:, None], TASK.build()
    names = {"auto": auto, "paddle": paddle, "build_model": TASK.make}
    names |= {"model": model, "loss": TASK.loss, "optimizer": adamw(model), "metrics": paddle.metric.Accuracy()}
    names |= {name: list(zip(inputs, labels)) for name in ("dataset", "train_data", "valid_data")}
    names |= {"inputs": inputs, "labels": labels, "x": inputs, "y": labels}
    if "language_model" in snippet.text:
        model, ids = LanguageModel(), labels.reshape(8, 8)
        names |= {"language_model": model, "optimizer": adamw(model), "ids": ids, "mask": np.ones((8, 8), "float32")}
    if "engine." in snippet.text and "engine = " not in snippet.text:
        names["engine"] = engine_for(TASK, strategy, adamw)
        names["engine"].step(inputs, labels)
    Path("block.py").write_text(snippet.text)
    runpy.run_path("block.py", names, "__main__")


LAYER = """
class Fragment(nn.Layer):
    def __init__(self):
        super().__init__()
        self.encoder, self.fc, self.gate, self.proj = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        y = hidden = self.fc(x) * self.gate(x)
{}
        return x + y
"""


@each_of([block for block in PYTHON if "self." in block.text and "class " not in block.text])
def test_a_part_of_a_forward_compiles(snippet, reader):
    Path("block.py").write_text(LAYER.format(textwrap.indent(snippet.text, 8 * " ")))
    task = Task(runpy.run_path("block.py", {"auto": auto, "nn": nn, "paddle": paddle})["Fragment"], None, nn.MSELoss())
    batch = np.zeros((4, 6, 8), "float32")
    assert "matmul" in engine_for(task, {"mesh": {"dp": 2, "mp": 2}}).dry_run(batch, batch, world_size=4)


def test_the_example_of_dist_learns(capsys):
    runpy.run_path(str(ROOT / "examples/dist_model.py"), run_name="__main__")
    first, *_, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first / 2


@each_of(blocks("diff"))
def test_both_sides_of_a_diff_run_and_define_the_same_names(snippet):
    sides = {"-": {}, "+": {}}
    for sign, names in sides.items():
        exec("\n".join(line[1:] for line in snippet.text.splitlines() if line[0] in (sign, " ")), names)
    assert sides["-"].keys() == sides["+"].keys()


@each_of(blocks("json"))
def test_json_has_the_keys_of_a_part_in_a_real_checkpoint(snippet, given_files):
    with safe_open(next(given_files.glob("run/shard-*")), "numpy") as shard:
        assert json.loads(snippet.text).keys() == json.loads(shard.metadata()["parts"])[0].keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    for link in manual.links(page):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in manual.anchors(target)), link


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) - {ROOT / link.partition("#")[0] for link in manual.links(README)} == set()


def test_the_files_that_are_named_exist():
    named = [
        span for span in manual.spans() if re.fullmatch(r"(benchmarks|configs|examples|passes|tests)/\S*", span.text)
    ]
    assert named and [f"{span}: {span.text}" for span in named if not (ROOT / span.text).exists()] == []
