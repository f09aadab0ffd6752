"""Users' names reach the terminal escaped and cut, wherever they are printed."""

import base64
import gzip
import json
import pickle
import re
import unicodedata

import numpy as np
import paddle
import pytest
import yaml
from effects import logged
from paddle import nn

from autostrategy import auto
from autostrategy.cli import main
from autostrategy.utils.terminal import printable, show_name

ODD = "a\x1b[2J\x07\r\nFORGED\x9b\u202e<b>z"
SHOWN = r"a\x1b[2J\x07\r\nFORGED\x9b\u202e<b>z"
LONG = "w" * 50_000
X, Y = np.ones((4, 4), "float32"), np.ones((4, 4), "float32")


def assert_clean(text):
    assert {c for c in text if unicodedata.category(c) in ("Cc", "Cf", "Cs", "Zl", "Zp")} <= {"\n"}
    assert "\nFORGED" not in text
    assert max(map(len, text.splitlines())) <= 2000


@pytest.fixture
def printed(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*args, status=0):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, args)))
        text = "".join(capsys.readouterr())
        assert stop.value.code == status, text
        assert_clean(text)
        return text

    return run


class Named(nn.Layer):
    def __init__(self, name):
        super().__init__()
        self.key = name
        self.add_sublayer(name, nn.Linear(4, 4))

    def forward(self, x):
        y = self.sublayers()[0](x)
        auto.fetch(y.mean(), self.key, logging=True)
        return y


class Halving(auto.Pass):
    name = ODD

    def apply(self, graph, context):
        rewriter = context.rewriter(graph)
        for op in rewriter:
            rewriter.keep(op)
            if op.kind == "matmul":
                rewriter.replace(op.result, rewriter.call(paddle.scale, op.result, 0.5))
        return rewriter.finish()


def engine_for(name, strategy=None, passes=()):
    model = Named(name)
    return auto.Engine(
        model, nn.MSELoss(), paddle.optimizer.SGD(0.1, model.parameters()), strategy=strategy, passes=passes
    )


def test_ordinary_text_is_left_alone_and_long_text_keeps_its_ends():
    for text in ("blocks.0.attn", "C:\\data\\模型\u3000é.yaml", "joined\u200dletters"):
        assert printable(text) == show_name(text) == text
    assert show_name(ODD) == printable(printable(ODD)) == SHOWN
    assert re.fullmatch(r"no file /aw+\.\.\.w+/z; give one", printable(f"no file /a{LONG}/z; give one"))
    assert len(printable("a name " * 10_000)) <= 2000 and len(show_name(LONG)) <= 120


def test_an_error_keeps_only_the_line_breaks_of_the_error_that_it_quotes():
    with pytest.raises(auto.ModelError) as caught:
        try:
            raise RuntimeError("first\n  second")
        except RuntimeError as error:
            raise auto.ModelError(f"{ODD}: {error}; mend it") from error
    assert str(caught.value) == f"{SHOWN}: first\n  second; mend it"
    with pytest.raises(auto.StrategyError) as caught:
        auto.Strategy({ODD: 1, "seed": ODD})
    assert len(str(pickle.loads(pickle.dumps(caught.value))).splitlines()) == 2


@pytest.mark.parametrize("name", [ODD, LONG, "a\udcff"], ids=["odd", "long", "stray byte"])
def test_arguments_in_errors(printed, name):
    for args in (
        [name],
        [f"--{name}"],
        ["check", name],
        ["check", "dp", f"--{name}"],
        ["check", "dp", "--set", f"{name}=1"],
        ["check", "dp", "--set", f"amp.level={name}"],
        ["convert", "dp", name],
        ["dry-run", "dp", "--model", name],
        ["dry-run", "dp", "--world-size", name],
        ["dry-run", "dp", "--html", f"{name}/page.html"],
        ["dry-run", "dp", "--script", name],
        ["dry-run", "dp", "--model", "mlp", "--cluster", name],
        ["dry-run", "dp", "--model", "mlp", "--device", name],
        ["plan", "--memory", name],
        ["train", "dp", "--data", name],
        ["export", name, "out.safetensors"],
    ):
        printed(*args, status=2)


def test_files_with_odd_names_keys_and_values(printed, tmp_path):
    file = tmp_path / ODD
    file.write_text(json.dumps({ODD: 1, LONG[:900]: 2, "amp": {"level": ODD, "custom_black_varnames": [ODD]}}))
    text = printed("check", ODD, status=2)
    assert len(text.splitlines()) == 4 and f"{SHOWN}:1: {SHOWN}: unknown field" in text
    file.write_text("a: [")
    assert printed("check", ODD, status=2).startswith(f"{SHOWN}:1: not valid YAML")
    file.write_text(json.dumps({"profiler": {"trace_path": ODD}}))
    assert printed("check", ODD) == f"{SHOWN}: ok\n"
    assert yaml.safe_load(printed("convert", ODD)) == {"profiler": {"trace_path": ODD}}
    assert SHOWN in repr(auto.Strategy(file).profiler)
    file.write_text(json.dumps({"train_batch_size": 8, ODD: 1}))
    assert SHOWN in printed("convert", ODD)


@pytest.mark.parametrize("name", [ODD, LONG], ids=["odd", "long"])
def test_a_models_names_in_listings_progress_notes_and_errors(name, printed, capsys, tmp_path):
    engine, shown = engine_for(name, {"qat": {"enable": True}}, [Halving()]), SHOWN if name == ODD else "w...w"
    texts = [engine.dry_run(X, Y, diff=True), engine.dry_run(X, Y, pir=True)]
    for call in (lambda: engine.fit(list(zip(X, Y)), batch_size=2), lambda: engine.save("small", training=False)):
        call()
        texts.append("".join(capsys.readouterr()))
    with logged() as notes:
        engine._session.compiler.context.note(f"about {name}")
    engine.save(ODD)
    assert SHOWN in printed("export", ODD, f"{ODD}.safetensors")
    assert f"{name}.weight" in engine.state_dict()
    for kind, call in (
        (auto.CheckpointError, lambda: engine_for("other").load(ODD)),
        (auto.StrategyError, lambda: engine_for(name, {"recompute": {"enable": 1, "checkpoints": ["q"]}}).step(X, Y)),
        (FloatingPointError, lambda: engine_for(name).step(X * np.inf, Y)),
    ):
        with pytest.raises(kind) as caught:
            call()
        texts.append(str(caught.value))
    for text in (*texts, *notes):
        assert_clean(text)
        assert shown in text


IMPORT_ALL = f"import runpy; globals().update(runpy.run_path({__file__!r}))"


def test_a_script_and_a_cluster_with_odd_names(printed, tmp_path):
    (tmp_path / "train.py").write_text(f"{IMPORT_ALL}\nengine_for({ODD!a}).step(X, Y)\n")
    (tmp_path / "cluster.json").write_text(json.dumps({"_base_": "a100.yaml", "name": ODD}))
    (tmp_path / "a100.yaml").write_text("{devices: 1, memory: 1GB, flops: 1e12}")
    options = ("--script", "train.py", "--cluster", "cluster.json", "--world-size", 1)
    assert f"an estimate for {SHOWN}" in printed("plan", *options)
    assert f"an estimate for {SHOWN}" in printed("dry-run", "dp", *options, "--html", "page.html")
    page = (tmp_path / "page.html").read_text()
    data = json.loads(gzip.decompress(base64.b64decode(re.search(r'id="data"[^>]*>([^<]*)', page)[1])))
    assert "FORGED" not in page and any(SHOWN in line for each in data["passes"] for line in each["lines"])
    (tmp_path / "wrong.py").write_text(f"{IMPORT_ALL}\nengine_for({ODD!a}, passes=[Halving()]).step(X, Y)\n")
    text = printed("verify", "dp", "--script", "wrong.py", status=1)
    assert re.search(f"first tensor: .*{re.escape(SHOWN)}", text) and f"responsible: the pass {SHOWN}" in text
