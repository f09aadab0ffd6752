"""`autostrategy.dist` in one process. tests/support/workers/semi_auto.py trains it on real ranks."""

import inspect
import re

import numpy as np
import paddle
import pytest
from dist_models import (
    COLUMNS,
    DECODER,
    MLP,
    ROWS,
    WHOLE,
    assert_trains_as_one_device,
    eagerly,
    line,
    loader_of,
    paddles_examples,
    tensor_plan,
    weights_in,
    with_split_weights,
)
from effects import logged
from paddle import distributed as stock
from paddle import nn
from paddle.static import InputSpec
from parity import adamw, assert_same_weights, eager_step, sgd, weights_of
from paths import ROOT

from autostrategy import auto, dist
from autostrategy.annotations import eager_loops
from autostrategy.semi_auto import ranks

BATCHES = MLP.batches([8, 8])


@pytest.fixture(autouse=True)
def no_global_state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ranks.note.cache_clear()
    yield
    stock.set_mesh(None)
    eager_loops.forget_data()


def made(optimizer=adamw, strategy=None, loader=None):
    model = MLP.build()
    return dist.to_static(model, loader, MLP.loss, optimizer(model), strategy)


def parameters(function):
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", dist.__all__)
def test_a_name_has_paddles_signature_and_is_listed(name):
    ours, theirs = getattr(dist, name), getattr(stock, name)
    assert ours is not theirs and f"`{name}`" in (ROOT / "docs/interface.md").read_text()
    assert parameters(ours.__init__ if inspect.isclass(ours) else ours)[: 2 if name == "Strategy" else None] == (
        parameters(theirs.__init__ if inspect.isclass(theirs) else theirs)
    )


@pytest.mark.parametrize("kind", ["DistModel", "ProcessMesh"])
def test_a_class_has_paddles_public_methods(kind):
    methods = {name: each for name, each in vars(getattr(stock, kind)).items() if inspect.isfunction(each)}
    public = [name for name in methods if name[0] != "_"]
    assert len(public) > 3
    for name in public:
        assert parameters(getattr(getattr(dist, kind), name)) == parameters(methods[name]), name


def test_other_names_are_paddles_own():
    assert all(getattr(dist, name) is getattr(stock, name) for name in {*stock.__all__, "fleet"} - {*dist.__all__})
    assert (dist.get_rank(), dist.get_world_size()) == (0, 1)
    with pytest.raises(AttributeError, match=r"neither has paddle\.distributed"):
        dist.shard_tenser  # noqa: B018


@pytest.mark.parametrize(
    ("name", "holds"),
    [
        ("ProcessMesh", "mesh.shape == [2, 3]"),
        ("shard_tensor", "d_tensor.tolist() == a.tolist()"),
        ("dtensor_from_fn", "d_tensor.tolist() == [1]"),
        ("reshard", "out_d_tensor.sum() == 200"),
        ("unshard_dtensor", "dense_tensor.shape == [4, 1024, 512]"),
        ("shard_layer", "isinstance(layer, MLP)"),
        ("Strategy", "strategy.changed()['sharding.stage'] == 2"),
        ("load_state_dict", "state_dict_to_load['w1'].tolist() == w1.tolist()"),
        ("parallelize", "dist.to_static(dist_model, None, None, dist_optimizer).strategy.mesh.pp == 2"),
    ],
)
def test_the_example_in_paddles_docstring(name, holds):
    exec(paddles_examples(name)[0], found := {})
    assert eval(holds, found)


@pytest.mark.parametrize(
    "name", ["shard_optimizer", "ShardingStage1", "ShardingStage2", "ShardingStage3", "shard_dataloader"]
)
def test_an_eager_loop_in_paddles_docstring_is_shown_the_line_to_write(name, monkeypatch):
    monkeypatch.setenv("RUN_STATIC", "0")
    with pytest.raises(auto.ModelError, match=r"dist_model = dist\.to_static\(model, loader, loss_fn, optimizer\)"):
        exec(paddles_examples(name)[0], {})


def test_paddles_example_for_eight_ranks_has_a_dry_run_and_says_how_many_to_start(monkeypatch):
    monkeypatch.setenv("RUN_STATIC", "1")
    with pytest.raises(auto.StrategyError, match="the job has 1 rank; start 8"):
        exec(paddles_examples("shard_dataloader")[0], found := {})
    dist_model = dist.to_static(*(found[name] for name in ("model", "dist_dataloader", "loss_fn", "opt")))
    text = dist_model.dry_run(world_size=8)
    assert "dp=2 x mp=2 x pp=2" in text and "f32[8, 4@mp]" in text


def test_an_eager_loop_is_stopped_only_over_annotated_tensors():
    annotated, plain = with_split_weights(MLP.build(), line()), MLP.build()
    assert eager_step(plain, MLP.loss, sgd(plain), *BATCHES[0]) > 0
    for _ in range(2):
        with pytest.raises(auto.ModelError, match="to_static"):
            eager_step(annotated, MLP.loss, sgd(annotated), *BATCHES[0])
    assert_same_weights(weights_of(annotated), weights_of(MLP.build()))
    with pytest.raises(auto.ModelError, match="to_static"):
        plain(dist.shard_tensor(BATCHES[0][0], line(), [ROWS])).sum().backward()


def test_a_sharded_loader_stops_an_eager_loop_until_a_dist_model_has_it():
    plain, loader = MLP.build(), dist.shard_dataloader(loader_of(MLP), line(ranks=1), shard_dims="x")
    with pytest.raises(auto.ModelError, match="to_static"):
        eager_step(plain, MLP.loss, sgd(plain), *next(loader()))
    dist_model, batch = made(loader=loader), next(loader())
    assert eager_step(plain, MLP.loss, sgd(plain), *batch) == pytest.approx(dist_model(*batch))


def test_an_eager_region_may_hold_annotations():
    class Counting(nn.Sequential):
        def forward(self, x):
            x = super().forward(x)
            return dist.reshard(x, line(ranks=1), [WHOLE]) + float(x.numpy().sum()) * 0

    model, loader = dist.shard_layer(Counting(*MLP.build()), line(ranks=1)), loader_of(MLP, (8, 8))
    assert_trains_as_one_device(MLP, dist.to_static(model, loader, MLP.loss, adamw(model)), loader, (8, 8))


def test_a_command_takes_a_script_with_its_mesh_and_its_stage(command, tmp_path):
    (tmp_path / "train.py").write_text(
        "from dist_models import *\n"
        "mesh = dist.ProcessMesh([[0, 1], [2, 3]], ['x', 'y'])\n"
        "model = with_split_weights(MLP.build(), mesh)\n"
        "optimizer = dist.shard_optimizer(adamw(model), dist.ShardingStage2('x'))\n"
        "dist.to_static(model, None, MLP.loss, optimizer)(*MLP.batches([8])[0])\n"
    )
    text = command("dry-run", "recompute", "--world-size", 4, "--script", "train.py")
    assert "dp=2 x mp=2" in text and re.search("reduce_scatter|reduce_bucket", text)


def test_annotated_inputs_give_the_mesh():
    inputs = dist.shard_tensor(BATCHES[0][0], dist.ProcessMesh([[0, 1], [2, 3]], ["x", "mp"]), [ROWS, WHOLE])
    assert "dp=2 x mp=2" in made().dry_run(inputs, BATCHES[0][1], world_size=4)


@pytest.mark.parametrize(("name", "field"), [("ep", "mesh.ep"), ("cp", "mesh.cp"), ("sep", "mesh.cp")])
def test_a_dimension_for_experts_or_the_context_sets_its_field(name, field):
    model = dist.shard_layer(MLP.build(), dist.ProcessMesh([[0, 1], [2, 3]], ["dp", name]))
    assert dist.to_static(model).strategy.changed() == {field: 2}
    with pytest.raises(auto.StrategyError, match=f"{field}: is 4, but the annotations' mesh has 2"):
        dist.to_static(model, strategy={"mesh": {field.removeprefix("mesh."): 4}})


def test_context_parallel_plans_set_cp():
    plan = {"layers.*.mix": dist.ContextParallel("all2all"), "embed": dist.PrepareContextParallel("all2all")}
    config = {"mp_config": {"parallelize_plan": tensor_plan()}, "cp_config": {"parallelize_plan": plan}}
    model, _ = dist.parallelize(DECODER.build(), None, dist.ProcessMesh([[0, 1], [2, 3]], ["sep", "mp"]), config)
    assert dist.to_static(model).strategy.changed() == {"mesh.cp": 2, "mesh.mp": 2}


@pytest.mark.parametrize("point", [{"layers.0": dist.SplitPoint.END}, {"layers.1": dist.SplitPoint.BEGINNING}])
def test_a_split_point_cuts_there_and_hooks_get_their_stages_mesh(point):
    meshes = []

    def hook_for(process_mesh):
        return lambda *_: meshes.append(process_mesh.process_ids)

    plan = {"layers.0": dist.PrepareLayerOutput(hook_for), "layers.1": dist.PrepareLayerInput(hook_for)}
    dist.set_mesh(line("pp"))
    config = {"pp_config": {"split_spec": point}, "mp_config": {"parallelize_plan": plan}}
    dist.parallelize(DECODER.build(), config=config)[0](paddle.zeros([1, 2], "int64"))
    assert meshes == [[0], [1]]


@pytest.mark.parametrize("kind", [dist.Strategy, stock.Strategy])
def test_a_strategy_takes_paddles_names(kind):
    strategy = kind({"sharding": {"enable": True}, "fused_passes": {"dropout_add": True}, "full_graph": True})
    strategy.fused_passes.enable = strategy.fused_passes.gemm_epilogue = strategy._recompute.enable = True
    strategy.fused_passes.dropout_add = False
    assert strategy.full_graph and strategy.fused_passes.gemm_epilogue
    expected = dict.fromkeys(["sharding.enable", "recompute.enable", "fused_passes.enable"], True)
    expected["fused_passes.fused_passes_list"] = ["fused_gemm_epilogue_pass"]
    assert made(strategy=strategy).strategy.changed() == expected
    assert auto.Engine(MLP.build(), strategy=strategy).strategy.changed() == expected
    with pytest.raises(auto.StrategyError, match="full_graph: false asks for an eager loop"):
        made(strategy=kind({"full_graph": False}))


def test_a_misspelt_field_of_paddles_own_strategy_is_refused():
    strategy = stock.fleet.auto.Strategy()
    assert auto.Strategy(strategy).assigned() == {}
    strategy.sharding.stgae = 2
    with pytest.raises(auto.StrategyError, match='did you mean "stage"'):
        auto.Engine(MLP.build(), strategy=strategy)


def test_paddles_own_sharded_objects_are_explained():
    mesh, model = stock.ProcessMesh([0], ["x"]), MLP.build()
    tensor = stock.shard_tensor(paddle.ones([8, 7]), mesh, [WHOLE])
    optimizer, loader = stock.shard_optimizer(sgd(model)), stock.shard_dataloader(loader_of(MLP), mesh)
    sharded = stock.shard_layer(MLP.build(), mesh)
    for call in (
        lambda: dist.to_static(sharded),
        lambda: dist.to_static(model, loader),
        lambda: dist.to_static(model, None, MLP.loss, optimizer),
        lambda: dist.to_static(model)(tensor),
        lambda: dist.reshard(tensor, mesh, [WHOLE]),
        lambda: dist.shard_optimizer(sgd(model), stock.ShardingStage1("x", mesh)),
        lambda: dist.save_state_dict({"x": tensor}, "saved"),
        lambda: auto.Engine(sharded),
        lambda: auto.Engine(model, MLP.loss, optimizer),
        lambda: auto.Engine(model, MLP.loss, sgd(model)).fit(loader),
        lambda: auto.Engine(model, MLP.loss, sgd(model)).step({"input": tensor, "label": BATCHES[0][1]}),
    ):
        with pytest.raises(auto.ModelError, match=r"paddle\.distributed's own .*from autostrategy import dist"):
            call()


class Pair(nn.Linear):
    def forward(self, first, second):
        return super().forward(first - second)


@pytest.mark.parametrize("source", ["loader", "input_spec", "lists"])
def test_a_call_knows_which_of_its_arguments_are_labels(source):
    model, (a, b, c, d) = Pair(3, 3), paddle.rand([4, 2, 3])
    samples = [{"extra": 0, "inputs": [a[n], b[n]], "labels": [c[n], d[n]]} for n in range(2)]
    loader = paddle.io.DataLoader(type(loader_of(MLP).dataset)(samples), batch_size=2)
    loader = dist.shard_dataloader(loader, line(ranks=1), input_keys=["inputs", "labels"])
    options = {"loader": {"loader": loader}, "input_spec": {"input_spec": [[InputSpec([2, 3])] * 2] * 2}, "lists": {}}
    dist_model = dist.to_static(model, loss=lambda out, scale, shift: (out * scale + shift).mean(), **options[source])
    if source != "lists":
        assert "matmul" in str(dist_model.serial_main_program("predict")) + str(dist_model.dist_main_program())
    inputs, labels = next(loader()).values()
    found = dist_model(inputs, labels) if source == "lists" else dist_model(*inputs, *labels)
    np.testing.assert_allclose(found, (model(a, b) * c + d).mean(), rtol=1e-6)


def test_a_state_dict_is_set_in_parts_and_resumes_dropout_and_the_loss_scale():
    def fresh():
        paddle.seed(np.random.default_rng().integers(1000))
        model = nn.Sequential(nn.Linear(7, 5), nn.Dropout())
        return dist.to_static(model, None, MLP.loss, adamw(model), {"amp": {"enable": True, "incr_every_n_steps": 1}})

    first, second = fresh(), fresh()
    first(*BATCHES[0])
    second.set_state_dict(first.state_dict("opt"))
    second.set_state_dict(first.state_dict("param"))
    assert first(*BATCHES[1]) == second(*BATCHES[1])
    np.testing.assert_equal(*({k: v.numpy() for k, v in each.state_dict().items()} for each in (first, second)))


def test_checkpoints_pass_between_an_engine_and_a_state_dict():
    first, second, third = made(), made(), made()
    first(*BATCHES[0])
    first.save("engine")
    dist.load_state_dict(second.state_dict(), "engine")
    second(*BATCHES[1])
    dist.save_state_dict(second.state_dict("param"), "weights")
    third.load("weights/version-0", load_optimizer=False)
    assert_same_weights(weights_in(third), weights_of(eagerly(MLP, [8, 8])[0]))


def test_each_save_is_a_version_of_any_tensors_and_plain_values():
    def state(value):
        half = paddle.full([2], value).astype("bfloat16")
        return {"half": half, "more": {"array": np.full(3, value), "scalar": paddle.full([], value), "step": value}}

    for value in (1, 2):
        dist.save_state_dict(state(value), "saved")
    for unique_id, value in ((None, 2), (0, 1)):
        dist.load_state_dict(found := state(0), "saved", unique_id=unique_id)
        more = found["more"]
        assert {*found["half"].astype("float32").tolist(), *more["array"], more["scalar"].item(), more["step"]} == {
            value
        }


def planned(plan, mesh=None, **config):
    config = {"mp_config": {"parallelize_plan": plan}, **config}
    return dist.parallelize(DECODER.build(), None, mesh or dist.ProcessMesh([[0, 1], [2, 3]], ["pp", "mp"]), config)


def test_half_a_sequence_parallel_range_does_not_change_the_model():
    with logged() as notes:
        model, _ = planned({"layers.*.mix": dist.SequenceParallelDisable(), "head": dist.SequenceParallelEnd()})
    ids = paddle.arange(6).reshape([2, 3])
    assert paddle.equal_all(model(ids), DECODER.build()(ids)) and "no SequenceParallelBegin matches" in notes[0]


def loaded(state, **options):
    dist.save_state_dict({"x": paddle.ones([2])}, "saved")
    dist.load_state_dict(state, "saved", **options)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: made(strategy={"gradient_merge": {"enable": True, "k_steps": 2}}), "each call of a DistModel is one"),
        (lambda: dist.shard_optimizer(sgd(MLP.build()), None, 4), "gradient_accumulation_steps has no effect"),
        (
            lambda: made(lambda m: dist.shard_optimizer(sgd(m), dist.ShardingStage1(0)), "sharding3"),
            "sharding.stage is 3, which goes before the optimizer's ShardingStage1",
        ),
        (lambda: dist.shard_tensor(nn.Linear(2, 2).weight, line(), [dist.Partial()]), "Partial has no effect"),
        (lambda: planned({"haed": dist.ColWiseParallel()}), "no layer matches; did you mean 'head'"),
        (lambda: planned({"layers.0": dist.ColWiseParallel()}), "which has no weight or bias"),
        (lambda: dist.parallelize(MLP.build()), "has no effect without"),
        (lambda: dist.save_state_dict({}, "saved", async_save=True), "async_save has no effect"),
        (lambda: loaded({"x": paddle.ones([2]), "y": 1}), "is loaded in part: it has no y"),
    ],
)
def test_what_has_no_effect_is_reported_once(call, text):
    with logged() as notes:
        call()
    assert sum(text in note for note in notes) == 1, notes


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dist.shard_tensor([1], [0, 1], [WHOLE]), "pass a dist.ProcessMesh"),
        (lambda: dist.shard_tensor([1], line(), ["x"]), "list a Shard, Replicate or Partial"),
        (lambda: dist.shard_tensor([1], line(), [COLUMNS]), r"does not fit the shape \[1\]"),
        (lambda: dist.shard_tensor([1], dist.ProcessMesh([[0, 1], [2, 3]]), [ROWS, ROWS]), "over both 'd0' and 'd1'"),
        (lambda: dist.shard_tensor(nn.Linear(2, 2).bias, line(), [ROWS], "float16"), "set amp in the strategy"),
        (lambda: dist.shard_optimizer(sgd(MLP.build()), print), "pass dist.ShardingStage1"),
        (lambda: dist.shard_dataloader(loader_of(MLP), line(), shard_dims="y"), r"choose one of \['x'\]"),
        (lambda: dist.shard_dataloader(loader_of(MLP), line(), is_dataset_splitted=True), "needs shard_dims"),
        (lambda: dist.to_static(MLP.build()).train(), "needs an optimizer"),
        (lambda: made()(BATCHES[0][0]), "the inputs and then the labels"),
        (lambda: made().dry_run(), "a loader or an input_spec"),
        (lambda: planned({}, dp_confg={}), "did you mean 'dp_config'"),
        (lambda: planned({"head": dist.ConvParallel()}), "ConvParallel, which cannot be carried out"),
        (lambda: planned({"head": dist.ColWiseParallel()}, line()), "needs a dimension named 'mp'"),
        (lambda: planned({}, pp_config={"split_spec": {"layers.*.up": dist.SplitPoint.END}}), "gives 4 stages"),
        (lambda: planned({}, pp_config={"split_spec": {"head": dist.SplitPoint.END}}), "a stage without layers"),
        (lambda: made(sgd).set_state_dict(made().state_dict()), r"another optimizer \(AdamW\)"),
        (lambda: made().set_state_dict({"0.bias_moment1_0": paddle.ones([12])}), "without optimizer_counters"),
        (lambda: made().set_state_dict({"0.bias": paddle.ones([3])}), r"shape \[3\] for 0.bias"),
        (lambda: loaded({"x": paddle.ones([3])}), r"saved as a tensor of shape \[2\]"),
        (lambda: loaded({"y": paddle.ones([2])}), "has none of the keys y"),
        (lambda: loaded({}, unique_id=5), r"no version 5; pass one of \[0\]"),
        (lambda: loaded({}, aoa_config={"aoa_statements": []}), "cannot apply aoa_config"),
    ],
)
def test_a_mistake_is_explained(call, message):
    with pytest.raises((auto.ModelError, auto.CheckpointError), match=message):
        call()
