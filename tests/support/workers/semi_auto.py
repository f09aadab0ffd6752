"""`autostrategy.dist` on real ranks, with no mesh in the strategy."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import mixtures
import numpy as np
import paddle
import pytest
import sequences
from cases import case, run_cases
from dist_models import (
    COLUMNS,
    DECODER,
    MLP,
    ROWS,
    WHOLE,
    assert_trains_as_one_device,
    eagerly,
    layout_of,
    line,
    loader_of,
    mesh_of,
    paddles_examples,
    sequence_plan,
    splits_of,
    tensor_plan,
    weights_in,
    with_split_weights,
    with_stages,
)
from effects import logged
from paddle import nn
from parity import ATOL, RTOL, Task, adamw, assert_same_weights, tokens, weights_of

from autostrategy import auto, dist
from autostrategy.semi_auto.ranks import everyone

TWO = (8, 8)


def stages():
    return dist.ProcessMesh([0]), dist.ProcessMesh([1])


@contextmanager
def shared_folder():
    folder = everyone().exchange(tempfile.mkdtemp() if dist.get_rank() == 0 else None, "a folder")[0]
    yield Path(folder)
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder)


@case(2)
def split_weights_train_evaluate_and_predict():
    model, loader = with_split_weights(MLP.build(), line()), dist.shard_dataloader(loader_of(MLP), [line()])
    dist_model = dist.to_static(model, loader, MLP.loss, dist.shard_optimizer(adamw(model)))
    plain = assert_trains_as_one_device(MLP, dist_model, loader)
    assert mesh_of(dist_model) == (1, 2, 1)
    assert splits_of(dist_model).items() >= {"2.weight": 1, "4.weight": 0}.items()
    inputs, labels = next(loader())
    dist_model.eval()
    np.testing.assert_allclose(dist_model(inputs, labels), MLP.loss(plain(inputs), labels), rtol=RTOL, atol=ATOL)
    dist_model.predict()
    np.testing.assert_allclose(dist_model(inputs)["out0"], plain(inputs), rtol=RTOL, atol=ATOL)


@case(2)
def the_example_in_paddles_docstring_of_to_static():
    np.random.seed(0)
    exec(paddles_examples("to_static")[0], found := {})
    assert found["outs"]["out0"].shape == (4, 8) and mesh_of(found["dist_model"]) == (1, 2, 1)
    np.testing.assert_allclose(found["loss"], np.mean((found["outs"]["out0"] - found["labels"]) ** 2), rtol=RTOL)


@case(2, **{f"stage{number}": number for number in (1, 2, 3)})
def a_sharded_optimizer_sets_the_stage(stage):
    model, loader = MLP.build(), dist.shard_dataloader(loader_of(MLP, TWO), line(), shard_dims="x")
    optimizer = dist.shard_optimizer(adamw(model), getattr(dist, f"ShardingStage{stage}")("x", line()))
    dist_model = dist.to_static(model, loader, MLP.loss, optimizer)
    assert_trains_as_one_device(MLP, dist_model, loader, TWO)
    slots = layout_of(dist_model).buckets[0].slots(layout_of(dist_model).storage)
    assert [slots[slot].sharded for slot in ("moment1", "grad", "param")] == [True, stage > 1, stage > 2]


@case(2)
def stages_follow_the_meshes_under_paddles_own_strategy():
    model, loader = with_stages(MLP.build(), *stages()), dist.shard_dataloader(loader_of(MLP, TWO), stages())
    strategy = paddle.distributed.Strategy({"pipeline": {"enable": True, "accumulate_steps": 2}})
    strategy._recompute.enable = True
    dist_model = dist.to_static(model, loader, MLP.loss, adamw(model), strategy)
    assert_trains_as_one_device(MLP, dist_model, loader, TWO)
    graph = layout_of(dist_model)
    assert [graph.owners(graph.bucket_of[f"{index}.weight"])[0] for index in (0, 2, 4, 6)] == [0, 0, 1, 1]
    assert dist_model.strategy.changed().items() >= {"pipeline.accumulate_steps": 2, "recompute.enable": True}.items()


class Tied(nn.Layer):
    def __init__(self, meshes=None):
        super().__init__()
        self.meshes, self.embed, self.fc = meshes, nn.Embedding(32, 8), nn.Linear(8, 8)
        if meshes:
            dist.shard_tensor(self.embed.weight, meshes[0], [WHOLE])

    def forward(self, ids):
        hidden, table = self.embed(ids), self.embed.weight
        if self.meshes:
            hidden = dist.reshard(hidden, self.meshes[1], hidden.placements)
            table = dist.reshard(table, self.meshes[1], [WHOLE])
        return paddle.matmul(self.fc(hidden), table, transpose_y=True)


@case(2)
def reshard_moves_an_activation_and_a_tied_weight_to_the_next_stage():
    task = Task(Tied, tokens())
    model, loader = Task(lambda: Tied(stages()), None).build(), loader_of(task, TWO)
    with logged() as notes:
        dist_model = dist.to_static(model, loader, task.loss, adamw(model), {"pipeline": {"accumulate_steps": 2}})
        assert_trains_as_one_device(task, dist_model, loader, TWO)
    graph = layout_of(dist_model)
    assert [list(graph.owners(graph.bucket_of[name])) for name in ("embed.weight", "fc.weight")] == [[0, 1], [1]]
    assert not notes


@case(2)
def the_mesh_of_shard_op_is_followed_in_fit():
    first, second = stages()

    class Staged(nn.Sequential):
        def forward(self, x):
            for index, layer in enumerate(self):
                x = auto.shard_op(layer, first if index < 2 else second)(x)
            return x

    model = Staged(*MLP.build())
    engine = auto.Engine(model, MLP.loss, adamw(model))
    engine.fit(loader_of(MLP, TWO), verbose=0)
    assert engine.strategy.mesh.pp == 2
    assert_same_weights(engine.state_dict(), weights_of(eagerly(MLP, TWO)[0]))


@case(2)
def a_loader_that_is_split_already_gives_each_rank_its_share():
    dataset, model = loader_of(MLP, TWO).dataset, MLP.build()
    own = paddle.io.DataLoader(dataset, batch_sampler=paddle.io.DistributedBatchSampler(dataset, 4))
    loader = dist.shard_dataloader(own, line("dp"), shard_dims="dp", is_dataset_splitted=True)
    assert_trains_as_one_device(MLP, dist.to_static(model, loader, MLP.loss, adamw(model)), loader, TWO)


@case(2)
def ranks_with_other_seeds_shuffle_alike():
    np.random.seed(dist.get_rank())
    loader = dist.shard_dataloader(loader_of(MLP, TWO, shuffle=True), line(), shard_dims=0)
    epochs = [[row for inputs, _ in loader() for row in inputs[:, 0].tolist()] for _ in range(2)]
    assert everyone().exchange(epochs, "the orders") == [epochs] * dist.get_world_size()
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1])


@case(2)
def activations_alone_give_the_mesh():
    model = MLP.build()
    model[1].register_forward_post_hook(lambda _, inputs, x: dist.reshard(x, line(), [COLUMNS]))
    model[2].register_forward_post_hook(lambda _, inputs, x: dist.reshard(x, line(), [dist.Partial()]))
    dist_model = dist.to_static(model, None, MLP.loss, adamw(model))
    assert_trains_as_one_device(MLP, dist_model, loader_of(MLP, TWO), TWO)
    assert mesh_of(dist_model) == (1, 2, 1)


def parallelized(mesh, **config):
    model = DECODER.build()
    model, optimizer = dist.parallelize(model, adamw(model), mesh, config)
    loader = loader_of(DECODER, TWO)
    dist_model = dist.to_static(model, loader, DECODER.loss, optimizer)
    assert_trains_as_one_device(DECODER, dist_model, loader, TWO)
    return dist_model


@case(2)
def parallelize_splits_the_sequence():
    dist_model = parallelized(dist.ProcessMesh([[0, 1]], ["dp", "mp"]), mp_config={"parallelize_plan": sequence_plan()})
    norms = [op for op in layout_of(dist_model).ops if op.kind == "layer_norm"]
    assert [op.args[0].shape for op in norms] == [(3, 8, 8)] * 3  # half the positions of 8 samples


@case(2)
def a_dimension_named_sep_splits_the_context():
    task = sequences.task(7, mask="padded", blocks=1)
    model, plan = task.build(), {"blocks.*.attention": dist.ContextParallel()}
    model, optimizer = dist.parallelize(model, adamw(model), line("sep"), {"cp_config": {"parallelize_plan": plan}})
    dist_model = dist.to_static(model, loader := loader_of(task, TWO), task.loss, optimizer)
    assert_trains_as_one_device(task, dist_model, loader, TWO)
    assert "all_to_all_parts" in {op.kind for op in layout_of(dist_model).ops}


@case(2)
def stacks_that_are_sharded_along_ep_get_their_tokens():
    task = mixtures.task("gathering", stacked=True, blocks=1)
    model = task.build()
    for name, param in model.named_parameters():
        dist.shard_tensor(param, line("ep"), [ROWS if mixtures.is_experts(name) else WHOLE])
    dist_model = dist.to_static(model, loader := loader_of(task, TWO), task.loss, adamw(model))
    assert_trains_as_one_device(task, dist_model, loader, TWO)
    assert "all_to_all" in {op.kind for op in layout_of(dist_model).ops}


@case(2)
def parallelize_splits_a_norm_alone():
    plan = tensor_plan() | {"layers.*.norm": dist.SequenceParallelEnable()}
    dist_model = parallelized(line("mp"), mp_config={"parallelize_plan": plan})
    assert next(op for op in layout_of(dist_model).ops if op.kind == "layer_norm").args[0].shape == (3, 8, 8)


def on_layout(layout, optimizer=adamw):
    model = MLP.build()
    own = optimizer(model)
    if layout == "mp":
        with_split_weights(model, line())
    elif layout == "pp":
        with_stages(model, *stages())
    elif layout == "stage3":
        dist.shard_optimizer(own, dist.ShardingStage3("dp", line("dp")))
    return model, dist.to_static(model, None, MLP.loss, own)


def rmsprop(model):
    return paddle.optimizer.RMSProp(0.01, epsilon=1e-3, momentum=0.5, parameters=model.parameters())


@case(2, adamw=(adamw, ["mp", "stage3", "pp"]), an_optimizer_with_its_own_update=(rmsprop, ["pp", "dp", "pp"]))
def a_state_dict_goes_on_under_other_layouts(optimizer, layouts):
    with shared_folder() as folder:
        for step, (layout, batch) in enumerate(zip(layouts, MLP.batches([8] * 3))):
            _, dist_model = on_layout(layout, optimizer)
            if step:
                state = {"model": dist_model.state_dict("param"), "optimizer": dist_model.state_dict("opt")}
                dist.load_state_dict(state, folder)
            dist_model(*batch)
            state = {"model": dist_model.state_dict("param"), "optimizer": dist_model.state_dict("opt")}
            dist.save_state_dict(state, folder, coordinator_rank=step % 2)
    assert_same_weights(weights_in(dist_model), weights_of(eagerly(MLP, [8] * 3, optimizer)[0]))


@case(2)
def a_layers_own_state_dict_is_saved_and_loaded_while_it_is_sharded():
    (model, dist_model), batches = on_layout("stage3"), MLP.batches(TWO)
    with shared_folder() as folder:
        dist_model(*batches[0])
        dist.save_state_dict(model.state_dict(), folder)
        dist_model(*batches[1])
        dist.load_state_dict(model.state_dict(), folder)
    assert_same_weights(weights_in(dist_model), weights_of(eagerly(MLP, [8])[0]))


@case(4)
def parallelize_gives_stages_of_split_weights():
    mesh = dist.ProcessMesh([[[0, 1], [2, 3]]], ["dp", "mp", "pp"])
    dist_model = parallelized(mesh, mp_config={"parallelize_plan": tensor_plan()}, pp_config={"split_spec": "layers"})
    graph, splits = layout_of(dist_model), splits_of(dist_model)
    assert mesh_of(dist_model) == (1, 2, 2)
    assert [graph.owners(graph.bucket_of[f"layers.{index}.up.weight"])[0] for index in range(3)] == [0, 0, 1]
    assert [splits.get(name) for name in ("embed.weight", "layers.2.down.weight", "head.bias")] == [1, 0, None]


@case(4)
def unnamed_dimensions_get_their_roles_from_their_uses():
    mesh = dist.ProcessMesh([[0, 1], [2, 3]], ["x", "y"])
    model = with_split_weights(MLP.build(), mesh)
    model[3].register_forward_post_hook(lambda _, inputs, x: dist.reshard(x.T, mesh, [COLUMNS, ROWS]).T)
    loader = dist.shard_dataloader(loader_of(MLP, TWO), mesh, shard_dims="x")
    optimizer = dist.shard_optimizer(adamw(model), dist.ShardingStage2("x"))
    dist_model = dist.to_static(model, loader, MLP.loss, optimizer)
    assert_trains_as_one_device(MLP, dist_model, loader, TWO)
    assert mesh_of(dist_model) == (2, 2, 1) and dist_model.strategy.sharding.degree == 2
    assert mesh["y"].process_ids == [[0, 1], [2, 3]][dist.get_rank() // 2]


@case(4)
def shares_that_do_not_go_with_the_order_of_the_ranks_are_refused():
    mesh, model = dist.ProcessMesh([[0, 1], [2, 3]], ["mp", "dp"]), MLP.build()
    loader = dist.shard_dataloader(loader_of(MLP), mesh, shard_dims="dp", is_dataset_splitted=True)
    with pytest.raises(auto.ModelError, match="make 'dp' the first dimension"):
        dist.to_static(model, loader, MLP.loss, adamw(model))(*next(loader()))


if __name__ == "__main__":
    run_cases()
