"""Eager regions and guards under the engine's other features."""

import gc
import weakref

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from effects import logged
from paddle import nn
from parity import adamw, assert_same_weights, features, merged, sgd, weights_of
from python_models import MODELS, WIDTH, Block, Net, assert_trains_as_eager, regions
from rounding import amp

from autostrategy import auto
from autostrategy.graph.primitives.python import EAGER_REGION

BATCHES = [features(7)(np.random.default_rng(seed), 8) for seed in range(4)]
RECOMPUTE = {"recompute": {"enable": True}}


def engine_for(make, strategy=None, optimizer=adamw, **options):
    paddle.seed(0)
    model = make()
    return auto.Engine(model, F.cross_entropy, optimizer(model), strategy=strategy, **options)


def trained(make, strategy=None, batches=BATCHES):
    engine = engine_for(make, strategy)
    return engine, [engine.step(*batch) for batch in batches]


class NoisyBlock(Block):
    """A region with a random mask, and a compiled layer in its middle."""

    def forward(self, x):
        signs = paddle.to_tensor(np.sign(x.numpy()))
        return x + F.dropout(self.down(F.dropout(self.up(x * signs), 0.3)), 0.3)


def noisy():
    return nn.Sequential(nn.Linear(7, WIDTH), *(NoisyBlock() for _ in range(3)), nn.Linear(WIDTH, 5))


class Whole(Net):
    """All of it is one region, with its products."""

    def forward(self, x):
        x.stop_gradient = False
        logits = self.head(self.blocks[0](self.stem(x)))
        return logits + paddle.grad(logits.sum(), x, create_graph=True)[0].mean(1, keepdim=True) * len(x.tolist())


@pytest.mark.parametrize("more", [{}, merged(2)], ids=["whole", "merged"])
def test_recompute_runs_a_region_again_with_the_same_random_masks(more):
    plain, losses = trained(noisy, {"seed": 1, **more})
    engine, found = trained(noisy, {"seed": 1, **more, **RECOMPUTE})
    assert found == losses
    assert_same_weights(engine.state_dict(), plain.state_dict())
    roles = [op.role for op in engine._session.plan.graph.ops if op.impl is EAGER_REGION]
    assert roles.count("backward") == roles.count("forward") == 9


def test_recompute_frees_what_a_region_keeps_for_backward(capsys):
    class Keeps(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            ctx.kept = np.zeros(1)
            alive[id(ctx.kept)] = ctx.kept
            print(len(alive))  # a list of counts would be Python state, and such a region is not run again
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    class Keeping(Block):
        def forward(self, x):
            return Keeps.apply(super().forward(x))

    most = []
    for strategy in (None, RECOMPUTE):
        alive = weakref.WeakValueDictionary()
        engine, _ = trained(lambda: nn.Sequential(nn.Linear(7, WIDTH), *(Keeping() for _ in range(5))), strategy)
        gc.collect()
        assert not alive, "tracing has left tensors behind"
        capsys.readouterr()
        engine.step(*BATCHES[0])
        most.append(max(map(int, capsys.readouterr().out.split())))
    assert most == [5, 1]


@pytest.mark.parametrize("name", ["OwnWeights", "CallsLayers", "Recurrent", "Experts", "BranchOnWeights"])
@pytest.mark.parametrize("level", ["o1", "o2"])
def test_amp_stays_near_float32(name, level):
    _, expected = trained(MODELS[name])
    _, found = trained(MODELS[name], amp("float16", level, init_loss_scaling=128))
    assert found != expected
    np.testing.assert_allclose(found, expected, rtol=1e-2)


@pytest.mark.parametrize(
    ("strategy", "words"),
    [
        (amp("bfloat16"), "computes its products in float32"),
        ({"qat": {"enable": True}}, "are not quantized"),
    ],
)
def test_a_pass_says_that_it_cannot_reach_the_products_of_a_region(strategy, words):
    with logged() as notes:
        trained(MODELS["Recurrent"], strategy, BATCHES[:1])
    assert any(words in note and "python_models.py:" in note for note in notes), notes


@pytest.mark.parametrize("make", [MODELS["OwnWeights"], MODELS["Experts"], Whole], ids=lambda make: make.__name__)
def test_weights_and_moments_on_a_disk(make, tmp_path):
    disk = {"device": "nvme", "nvme_path": str(tmp_path)}
    strategy = {"sharding": {"enable": True, "stage": 3}, "offload": {"param": disk, "optimizer": disk}}
    assert_same_weights(trained(make, strategy)[0].state_dict(), trained(make)[0].state_dict())


@pytest.mark.parametrize("name", ["Experts", "FlippingBranch", "Hosted"])
def test_a_resumed_run_goes_on_alike(name, tmp_path):
    whole, _ = trained(MODELS[name])
    trained(MODELS[name], None, BATCHES[:2])[0].save(tmp_path / "saved")
    engine = engine_for(MODELS[name])
    engine.load(tmp_path / "saved")
    for batch in BATCHES[2:]:
        engine.step(*batch)
    assert_same_weights(engine.state_dict(), whole.state_dict())


@pytest.mark.parametrize("name", ["CallsLayers", "BranchOnBatch", "Hosted", "Recurrent"])
def test_evaluate_and_predict(name):
    engine, _ = trained(MODELS[name])
    plain, (inputs, labels) = MODELS[name](), BATCHES[1]
    plain.set_state_dict(engine.state_dict())
    plain.eval()
    samples = list(zip(inputs, labels))
    loss = F.cross_entropy(plain(paddle.to_tensor(inputs)), paddle.to_tensor(labels)).item()
    assert engine.evaluate(samples, batch_size=8, verbose=0)["loss"] == pytest.approx(loss, rel=1e-5)
    ((found,),) = engine.predict(samples, 1, batch_size=8, verbose=0)
    np.testing.assert_allclose(found, plain(paddle.to_tensor(inputs)).numpy(), rtol=2e-5, atol=2e-6)
    assert_same_weights(engine.state_dict(), weights_of(plain))


@pytest.mark.parametrize(
    "strategy",
    [
        {"auto_mode": "full", "planner": {"cluster": "a100"}},
        {"tuning": {"enable": True, "profile_start_step": 1, "profile_end_step": 2}, **RECOMPUTE},
        {"profiler": {"enable": True}},
    ],
    ids=["planner", "tuning", "profiler"],
)
@pytest.mark.parametrize("name", ["Counter", "LayerDrop", "Experts", "ShortcutOnBatch"])
def test_choosing_and_timing_leave_the_result_alone(name, strategy):
    assert_trains_as_eager(MODELS[name], strategy, updates=3)


def test_a_fetch_inside_a_region():
    class Fetches(Net):
        def middle(self, h, x):
            auto.fetch(paddle.to_tensor(x.numpy().max()), "largest", logging=True)
            return h

    engine = engine_for(Fetches)
    for batch in engine.dataloader(list(zip(*BATCHES[0])), batch_size=8, mode="train"):
        assert engine.run(batch)["fetches"] == {"largest": BATCHES[0][0].max()}
    assert engine.updates == 1


@pytest.mark.parametrize(("name", "words"), [("OnHost", "reads a tensor on the host"), ("BranchOnBatch", "asks for")])
def test_an_export_with_python_is_refused_with_its_line(name, words, tmp_path):
    engine, _ = trained(MODELS[name], None, BATCHES[:1])
    with pytest.raises(auto.ModelError, match=rf"python_models.py:\d+: .*{words}.*an inference model cannot"):
        engine.save(tmp_path / "model", training=False)
    assert not list(tmp_path.iterdir())


def test_without_eager_regions_the_line_is_refused_and_guards_stay():
    with pytest.raises(auto.ModelError, match=r"python_models.py:\d+: .numpy\(\) .*eager_regions is false"):
        trained(MODELS["OnHost"], {"eager_regions": False})
    assert not regions(assert_trains_as_eager(MODELS["FlippingBranch"], {"eager_regions": False}))


def test_a_pipeline_names_the_region_that_it_cannot_cut():
    with pytest.raises(auto.StrategyError, match=r"an eager region stays on one stage .*with_features.py:\d+"):
        engine_for(Whole, {"mesh": {"pp": 2}}, sgd).dry_run(*BATCHES[0], world_size=2)


def test_an_error_in_a_region_names_its_line_and_changes_nothing():
    class Fails(Net):
        def middle(self, h, x):
            if x.numpy()[0, 0] > 100:
                raise KeyError("an outlier")
            return h

    engine, _ = trained(Fails, None, BATCHES[:1])
    before = engine.state_dict()
    with pytest.raises(auto.ModelError, match=r"with_features.py:\d+: KeyError: 'an outlier'"):
        engine.step(BATCHES[1][0] + 200, BATCHES[1][1])
    assert_same_weights(engine.state_dict(), before)
    assert engine.step(*BATCHES[1]) == trained(Fails, None, BATCHES[:2])[1][1]


def test_values_that_tracing_makes_up_are_not_blamed_on_the_model():
    class Picky(Net):
        def setup(self):
            self.pick = nn.Linear(WIDTH, 1, nn.initializer.Constant(0.0))

        def look_up(self, index):
            return {0: 0.5}[int(np.ceil(np.abs(index.numpy()).max()))]

        def middle(self, h, x):
            return h * self.look_up(self.pick(h).detach())

    paddle.seed(0)
    expected = F.cross_entropy(Picky()(paddle.to_tensor(BATCHES[0][0])), paddle.to_tensor(BATCHES[0][1]))
    assert trained(Picky, None, BATCHES[:1])[1] == pytest.approx([expected.item()])
