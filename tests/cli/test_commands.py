"""dry-run and train, the presets, and the examples."""

import json
import re
import subprocess
import sys

import pytest
from launching import run_ranks
from paths import ROOT

from autostrategy import auto
from autostrategy.cli.common import fewest_ranks
from autostrategy.utils import blas

PRESETS = sorted(path.stem for path in (ROOT / "configs").glob("*.yaml"))
FIGURES = {"peak_bytes", "param_bytes", "grad_bytes", "optimizer_bytes", "activation_bytes", "sent_bytes", "bubble"}


def test_json_figures_follow_from_the_model(command):
    report = json.loads(command("dry-run", "dp", "--world-size", 4, "--model", "mlp", "--json"))
    nbytes = 4 * 8 * (2048 * 2048 + 2048)
    assert [rank["rank"] for rank in report["ranks"]] == [0, 1, 2, 3]
    rank = report["ranks"][3]
    assert set(rank) >= FIGURES
    assert (rank["param_bytes"], rank["grad_bytes"], rank["optimizer_bytes"]) == (nbytes, nbytes, 2 * nbytes)
    assert rank["sent_bytes"] == 2 * nbytes * 3 / 4


def test_diff_and_pir(command):
    text = command("dry-run", "dp", "--world-size", 2, "--model", "mlp", "--rank", 1, "--diff", "--pir")
    assert "# rank 1 of 2 (dp=1, mp=0, pp=0), stage 0, backward" in text
    assert "\n+all_reduce_grads(bucket=bucket0, axis=dp" in text
    assert '"pd_op.matmul"' in text and "tensor<16x2048xf32>" in text


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_compiles(command, preset):
    ranks = max(fewest_ranks(auto.Strategy(preset)), 2)
    model = "moe-tiny" if auto.Strategy(preset).mesh.ep > 1 else "gpt-tiny"
    report = json.loads(command("dry-run", preset, "--world-size", ranks, "--model", model, "--seq-len", 16, "--json"))
    assert len(report["ranks"]) == ranks and report["ranks"][0]["peak_bytes"] > 0


def test_a_script_runs_up_to_its_first_update_under_the_given_strategy(command, tmp_path):
    (tmp_path / "sizes.py").write_text("SAMPLES = 24\n")
    (tmp_path / "train.py").write_text(
        "import sys, numpy, paddle, sizes\n"
        "from autostrategy import auto\n"
        "print('chatter')\n"
        "model = paddle.nn.Linear(int(sys.argv[2]), 3)\n"
        "optimizer = paddle.optimizer.SGD(0.1, model.parameters())\n"
        "engine = auto.Engine(model, paddle.nn.MSELoss(), optimizer, strategy={'mesh': {'dp': 5}})\n"
        "if __name__ == '__main__':\n"
        "    engine.step(*(numpy.ones((sizes.SAMPLES, n), 'float32') for n in (int(sys.argv[2]), 3)))\n"
        "    raise SystemExit('too far')\n"
    )
    options = ("gradient_merge", "--world-size", 2, "--json", "--script", tmp_path / "train.py")
    report = json.loads(command("dry-run", *options, "--", "--width", 9))
    assert (report["batch_size"], report["micro_batches"], report["ranks"][0]["param_bytes"]) == (24, 4, 4 * 30)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["dry-run", "dp", "--model", "gpt-tini"], "gpt-tiny"),
        (["dry-run", "dp", "--world-size", 2, "--rank", 2], "no rank 2 in a world of 2"),
        (["dry-run", "demo", "--world-size", 3], "needs 2 ranks, but there are 3"),
        (["dry-run", "dp", "--script", "absent.py"], "absent.py: no such script"),
        (["dry-run", "dp", "--script", ROOT / "tests/conftest.py"], "ended without an update"),
        (["dry-run", "dp", "--script", "a.py", "--model", "mlp"], "--model is for bundled models"),
        (["train", "dp", "--data", "[red]absent[/red]"], "[red]absent[/red]: no such file"),
    ],
)
def test_bad_input_exits_with_2(command, args, message):
    assert message in command(*args, status=2)


def test_train_learns_text_on_two_ranks_and_prints_nothing_else(tmp_path):
    options = ["train", "demo", "--steps", "20", "--batch-size", "4", "--seq-len", "32"]
    done = subprocess.run(
        [sys.executable, "-m", "autostrategy", *options], capture_output=True, text=True, timeout=400, cwd=tmp_path
    )
    assert (done.returncode, done.stderr) == (0, "")
    line = r"epoch 1/1  step \d+/20  loss (\S+)(  \S+ samples/s  \S+ left)?"
    line += r"(  grad norm \S+)?(  \d+ tokens/s  \S+ GFLOP/s)?"
    losses = [float(re.fullmatch(line, text)[1]) for text in done.stdout.splitlines()]
    assert losses[0] > 5 and losses[-1] < 4
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("example", "best"), [("engine.py", 0.2), ("static_graph.py", 0.1)])
def test_an_example_ends_at_the_same_loss_alone_and_on_two_ranks(example, best):
    script = ROOT / "examples" / example
    alone = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200, check=True).stdout
    one, two = (float(re.findall(r"loss (\d\.\d+)", log)[-1]) for log in (alone, run_ranks(script, 2).logs[0]))
    assert one < best and two == pytest.approx(one, abs=1.1e-4)  # the last digit printed


AMD = "vendor_id : AuthenticAMD\nflags : sse2 fma avx2\n"


@pytest.mark.parametrize(
    ("cpuinfo", "given", "expected"),
    [
        (AMD, {}, "5"),
        (AMD.rstrip() + " avx512f avx512cd avx512bw avx512dq avx512vl", {}, "7"),
        (AMD.rstrip() + " avx512f", {}, "5"),
        (AMD, {blas.SETTING: "3"}, "3"),
        (AMD, {blas.SWITCH: "off"}, None),
        (AMD, {"MKL_CBWR": "COMPATIBLE"}, None),
        (AMD.replace("avx2", "avx"), {}, None),
        (AMD.replace("AuthenticAMD", "GenuineIntel"), {}, None),
    ],
)
def test_the_blas_setting_is_made_only_where_it_is_safe(tmp_path, cpuinfo, given, expected):
    (tmp_path / "cpuinfo").write_text(cpuinfo)
    environment = dict(given)
    blas.tune(environment, tmp_path / "cpuinfo")
    assert environment.get(blas.SETTING) == expected
