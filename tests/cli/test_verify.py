"""The verify command: it passes what is right, says its exceptions, and catches planted faults."""

import re

import paddle
import pytest
from launching import WORKERS

from autostrategy.cli import main
from autostrategy.runtime.context import ExecutionContext

SCRIPT = WORKERS / "verify_script.py"
MERGED = ("gradient_merge.enable=true", "gradient_merge.k_steps=2")
SUMMED = (*MERGED, "gradient_merge.avg=false")
AMP = ("amp.enable=true", "amp.dtype=bfloat16")


@pytest.fixture
def verify(capsys, tmp_path):
    empty = tmp_path / "strategy.yaml"
    empty.write_text("seed: 1\n")

    def run(*settings, script=None, options=(), status=0):
        arguments = ["verify", str(empty), *options, *(f"--set={setting}" for setting in settings)]
        if script is not None:
            arguments += ["--script", str(SCRIPT), "--", *script.split()]
        with (
            pytest.raises(SystemExit) as stop,
            paddle.static.scope_guard(paddle.static.Scope()),
            paddle.pir.core.program_guard(paddle.static.Program(), paddle.static.Program()),
        ):
            main(arguments)
        printed = "".join(capsys.readouterr())
        assert stop.value.code == status, printed
        assert ("verified:" in printed) == (status == 0)
        return printed

    yield run
    paddle.disable_static()


@pytest.mark.parametrize(
    ("settings", "script", "said"),
    [
        (MERGED, "dropout", "dropout is off"),
        (MERGED, "called", "dropout is off"),
        (MERGED, "norm", "running statistics"),
        (("fused_passes.enable=true",), "norm", "0.bias is zero but for rounding"),
        (SUMMED, "", "sums the gradients of the same 2 parts"),
        ((*AMP, *SUMMED), "", "against amp on one device"),
        (("amp.enable=true", "amp.level=o2", *MERGED), "", "against amp on one device"),
        (MERGED, "static dropout norm", "(?s)running statistics.*dropout is off"),
        (SUMMED, "static", "sums the gradients"),
        (MERGED, "static fixed", "takes only 6 samples"),
        (MERGED, "static-layer dropout", "dropout is off"),
    ],
)
def test_exceptions_are_handled_and_said(verify, settings, script, said):
    assert re.search(said, verify(*settings, script=script))


@pytest.mark.parametrize("script", ["dicts", "static-layer dicts"])
def test_the_reference_calls_the_loss_as_the_engine_does(verify, script):
    assert "verified:" in verify(*MERGED, script=script)


def test_a_plain_model_needs_no_stated_exception(verify):
    assert not re.search("dropout|batch norm|sums", verify(*MERGED, script=""))


@pytest.mark.parametrize(("settings", "script"), [(MERGED, ""), (MERGED, "static"), (AMP, ""), (SUMMED, "")])
def test_a_doubled_scale_is_caught_under_adam_with_clipping(verify, settings, script):
    printed = verify(*settings, script=f"doubled {script}", status=1)
    found, expected = map(float, re.search(r"values is (\S+), and should be (\S+)", printed).groups())
    assert found / expected == pytest.approx(2, rel=1e-2)
    assert "responsible: the pass Scale" in printed


def test_a_small_fault_in_one_tensor_is_named(verify):
    assert "first tensor: the gradient of 0.bias in update 1" in verify(script="slightly", status=1)


def test_a_fault_in_the_update_is_caught_though_the_gradients_match(verify):
    printed = verify(script="stuck", status=1)
    assert "first tensor: 0.weight after update 1" in printed
    assert "responsible: the pass DropUpdate" in printed


def test_a_built_in_feature_is_blamed(verify, monkeypatch):
    number = ExecutionContext._number
    # Micro-batches are no longer averaged.
    monkeypatch.setattr(ExecutionContext, "_number", lambda ctx, feed: feed.kind == "share" or number(ctx, feed))
    printed = verify(*MERGED, "sharding.enable=true", script="", status=1)
    assert "without sharding: still differs" in printed
    assert "responsible: gradient_merge" in printed


def test_a_dropped_reduction_is_caught_and_blamed(verify):
    named = ("fused_passes.enable=true", "fused_passes.fused_passes_list=[harmless, drop_reduction]")
    printed = verify(*named, *MERGED, script="registered", options=["--nproc=2"], status=1)
    assert "first tensor: the gradient of 2.bias" in printed
    assert "without the pass harmless: still differs" in printed
    assert "responsible: the pass drop_reduction" in printed


def test_ranks_share_the_weights_and_batch_of_a_script_without_a_seed(verify):
    sharded = ("sharding.enable=true", "sharding.stage=3", "gradient_scale=false")
    assert "gradient_scale false" in verify(*sharded, *AMP, script="norm dropout unseeded", options=["--nproc=2"])


def test_plain_paddles_own_rounding_over_a_large_vocabulary_is_no_mismatch(verify):
    split = ("mesh.mp=2", "mp_optimization.replace_with_parallel_cross_entropy=true")
    assert "sensitivity to rounding" in verify(*split, script="classes", options=["--nproc=2"])


def test_a_bundled_model_passes_with_its_own_adamw(verify):
    assert "3 updates of AdamW: match" in verify(*MERGED, options=["--batch-size=2", "--seq-len=8"])


def test_bad_input(verify):
    assert "another loss each time" in verify(script="noise", status=2)
    assert "needs 2 ranks" in verify("mesh.dp=2", script="", options=["--nproc=1"], status=2)
    assert "unknown model" in verify(options=["--model=gpt-tiniest"], status=2)
