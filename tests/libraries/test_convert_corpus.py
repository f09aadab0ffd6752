"""Configs that other people wrote. They lie beside the checkout, and without them these tests skip."""

import json
import os
import re
from pathlib import Path

import pytest
from foreign_configs import script_from
from paths import ROOT

from autostrategy import cli
from autostrategy.compiler.settings import audit, mesh_for
from autostrategy.errors import StrategyError
from autostrategy.strategy import Strategy

CORPUS = Path(os.environ.get("CORPUS_DIR") or ROOT.parent / "shared" / "corpus")
FILES = sorted(path for path in CORPUS.glob("*/**/*") if path.suffix in (".json", ".yaml", ".yml"))
VALID = [path for path in FILES if not path.name.startswith("invalid_")]

pytestmark = pytest.mark.skipif(not FILES, reason="the corpus is not beside the checkout")

# Files whose patterns name the layers of Hugging Face's GPT-2 or BERT, which no bundled model has.
UNFIT = ("dse_compress_gpt2_w8a8_fp16", "dse_compress_layer_reduction", "dse_compress_zeroquant_w4w8a8")
# Files whose degrees or patterns need another model than gpt-tiny.
MODELS = {
    "generation_gpt_175B_mp8": "gpt3-1.3b",
    "llama2_70b_static_vpp": "gpt3-175b",
    "dse_compress_channel_prune": "resnet18",
}
# A dry run takes seconds, so one file of each format stands for the rest, unless CORPUS=all.
USUAL = ("transformers_zero3_auto", "neox_pythia_70m", "pretrain_gpt_13B_sharding8", "qwen_14b_dp2tp2pp2")


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def ranks_for(strategy):
    mesh = strategy.mesh
    return (mesh.dp or 2 * mesh.ep) * mesh.mp * mesh.cp * (mesh.pp or 1)


@each(VALID)
def test_a_valid_file_loads_and_its_conversion_is_equal(path, tmp_path):
    strategy = Strategy(path)
    (tmp_path / "s.yaml").write_text(strategy.to_yaml())
    assert Strategy(tmp_path / "s.yaml") == strategy
    idle = audit(strategy, mesh_for(strategy, ranks_for(strategy)))
    assert set(idle) <= set(strategy.notes)


def test_every_suggested_line_runs():
    scripts = [script_from(Strategy(path)) for path in VALID]
    for script in scripts:
        if "optimizer" in script:
            script["model"](script["paddle"].ones([1, 2])).sum().backward()
            script["optimizer"].step()
            assert script["model"].weight.isfinite().all()
    assert sum("optimizer" in script for script in scripts) > len(scripts) / 2


@each(sorted(set(FILES) - set(VALID)))
def test_an_unfilled_template_is_refused_by_line(path):
    with pytest.raises(StrategyError) as caught:
        Strategy(path)
    lines = path.read_text().splitlines()
    for problem in str(caught.value).splitlines():
        number, placeholder = re.fullmatch(r'.*\.json:(\d+): .*, got "(\w+)"', problem).groups()
        assert placeholder in lines[int(number) - 1]


def _to_dry_run():
    """Of files that convert to the same strategy, one."""
    if os.environ.get("CORPUS") != "all":
        return [path for path in VALID if path.stem in USUAL]
    strategies = {path: Strategy(path) for path in VALID if path.stem not in UNFIT}
    return list({repr(strategy): path for path, strategy in strategies.items()}.values())


@each(_to_dry_run())
def test_a_file_dry_runs(path, capsys):
    size, model = str(ranks_for(Strategy(path))), MODELS.get(path.stem, "gpt-tiny")
    with pytest.raises(SystemExit) as caught:
        cli.main(["dry-run", str(path), "--world-size", size, "--model", model, "--rank", "0", "--json"])
    out, err = capsys.readouterr()
    assert caught.value.code == 0, err
    report = json.loads(out)
    assert report["ranks"][0]["peak_bytes"] > 0
    assert set(Strategy(path).notes) <= set(report["notes"])
