"""The programs, prices and refusals of `mesh.ep`. tests/distributed/test_expert_parallel.py trains them."""

import numpy as np
import paddle
import pytest
from mixtures import Counting, is_experts, task
from paddle import nn
from parity import GPT_TASK, Task, assert_matches, features, sgd, tokens
from planning import cluster, searched
from runs import dry, engine_for

from autostrategy import auto
from autostrategy.graph.blocks import forward_ops, repeated_layers
from autostrategy.models.llama import Llama
from autostrategy.models.llama_variant import Experts, LlamaVariant

EP2 = {"mesh": {"ep": 2}}


def llama(experts, hidden=8, blocks=3):
    variant = LlamaVariant(experts=Experts(experts, 2, hidden, shared_hidden=8))
    return Task(lambda: Llama(32, 16, 4, 2, blocks, 24, variant), tokens())


def cost(mixture, strategy, ranks):
    engine = engine_for(mixture, strategy | {"planner": {"cluster": cluster()}})
    return engine.cost(*mixture.batches([8])[0], world_size=ranks).ranks[0]


def test_blocks_stay_whole_for_recompute_and_pipelines():
    graph = dry(llama(8), EP2, 2).plan(0).graph
    ops = forward_ops(graph)
    assert [ops[block.stop - 1].layer for block in repeated_layers(graph)] == ["blocks.0", "blocks.1", "blocks.2"]
    assert [op.kind for op in ops].count("all_to_all") == 6


def test_a_dry_run_shows_the_ranks_own_experts():
    listed = task("gathering", blocks=1)
    text = engine_for(listed, EP2).dry_run(*listed.batches([8])[0], world_size=2, rank=1)
    assert "(dp=1, mp=0, pp=0, ep=1)" in text and text.count("= all_to_all(") == 4
    assert [number for number in range(4) if f"experts.{number}.up.weight" in text] == [2, 3]


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_rank_is_priced_for_its_experts_and_for_the_tokens_that_it_sends(ranks):
    mixture = llama(8, blocks=1)
    sizes = {name: 4 * param.size for name, param in mixture.build().named_parameters()}
    experts = sum(size for name, size in sizes.items() if name.endswith(("mlp.gate", "mlp.up", "mlp.down")))
    plain, spread = (cost(mixture, strategy, ranks) for strategy in ({}, {"mesh": {"ep": ranks}}))
    share = (ranks - 1) / ranks
    assert spread["param_bytes"] == plain["param_bytes"] - share * experts
    rows = mixture.batches([8])[0][0].size // ranks * 2
    expected = plain["sent_bytes"] - 2 * share * experts + 4 * share * rows * 16 * 4
    assert spread["sent_bytes"] == pytest.approx(expected, rel=0.03)


def test_the_planner_spreads_heavy_experts_on_a_slow_link():
    fixed = {"mesh": {"mp": 1, "pp": 1, "cp": 1}}
    best = searched(llama(8, 512, 1), 2, fixed, on=cluster(bandwidth=10**7, latency=1e-5))[1][0]
    assert best.mesh.ep == 2


class Unlike(nn.Layer):
    def __init__(self):
        super().__init__()
        self.experts = nn.LayerList(nn.Sequential(nn.Linear(7, 9), f(), nn.Linear(9, 5)) for f in (nn.Tanh, nn.GELU))

    def forward(self, x):
        return sum(expert(x) for expert in self.experts)


def changed(change):
    listed = task("skipping", blocks=1)

    def make():
        model = listed.make()
        change(model.blocks[0].mixture.experts)
        return model

    return Task(make, listed.batch, listed.loss)


def tie(experts):
    experts[1].down.weight = experts[0].down.weight


def widen(experts):
    experts[1].up, experts[1].down = nn.Linear(8, 6), nn.Linear(3, 8)


def count(experts):
    for number in range(len(experts)):
        experts[number] = Counting()


@pytest.mark.parametrize(
    ("model", "ranks", "ep", "message"),
    [
        (GPT_TASK, 2, 2, r"mesh\.ep: no experts were found .* auto\.experts"),
        (Task(Unlike, features(7)), 2, 2, r"experts looks like experts, but they differ .* auto\.experts"),
        (changed(tie), 2, 2, r"experts\.1\.down\.weight is tied to blocks\.0\.mixture\.experts\.0\.down"),
        (changed(widen), 2, 2, r"experts\.1\.up\.weight has another shape"),
        (changed(count), 2, 2, r"the layers of blocks\.0\.mixture\.experts, and .* write state"),
        (task("gathering", blocks=1), 3, 3, r"3 does not divide the 4 experts of blocks\.0\.mixture\.experts"),
        (task("gathering", blocks=1), 6, 4, r"mesh\.ep"),
    ],
)
def test_what_cannot_be_spread_is_refused_with_the_reason(model, ranks, ep, message):
    with pytest.raises(auto.StrategyError, match=message):
        dry(model, {"mesh": {"ep": ep}}, ranks).plan(0)


def test_the_annotation_gives_each_token_to_the_experts_that_it_names():
    x, stack = paddle.randn([2, 3, 4]), paddle.randn([5, 4, 6])
    chosen = paddle.randint(0, 4, [2, 3, 2])
    expected = np.einsum("btd,btkdf->btkf", x.numpy(), stack.numpy()[chosen.numpy()])
    for experts, *stacks in ((paddle.matmul, stack), ([lambda rows, w=w: rows @ w for w in stack],)):
        np.testing.assert_allclose(auto.experts(experts, x, chosen, *stacks).numpy(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("indices", "stacks", "message"),
    [
        (np.zeros([3], "int64"), [(2, 4, 4)], "an axis for the choices"),
        (np.zeros([3, 1], "float32"), [(2, 4, 4)], "pass integers"),
        (np.zeros([2, 1], "int64"), [(2, 4, 4)], "an axis for the choices"),
        (np.zeros([3, 1], "int64"), [(2, 4, 4), (3, 4, 4)], "number of experts as their first dimension"),
        (np.zeros([3, 1], "int64"), [], "takes a list of layers"),
    ],
)
def test_the_annotation_refuses_other_arguments(indices, stacks, message):
    with pytest.raises(auto.ModelError, match=message):
        auto.experts(paddle.matmul, paddle.ones([3, 4]), paddle.to_tensor(indices), *map(paddle.ones, stacks))


def test_an_annotated_mixture_trains_on_one_device_and_is_exported(tmp_path):
    mixture = task("annotated", stacked=True, blocks=1)
    engine, ((ids, _),) = assert_matches(mixture, {}, sgd, (8,)), mixture.batches([3])
    assert any(map(is_experts, engine.state_dict()))
    engine.save(str(tmp_path / "model"), training=False)
    (plain := mixture.build()).set_state_dict(engine.state_dict())
    found, expected = (model(paddle.to_tensor(ids))[0] for model in (paddle.jit.load(str(tmp_path / "model")), plain))
    np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-5)
