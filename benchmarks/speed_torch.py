"""The speed benchmark's worker for PyTorch and DeepSpeed. It runs in the peers' environment."""

import os
from functools import partial

import torch
import torch.distributed as dist
from speed_torch_models import build, loss
from speed_turns import Turns
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
CLIP = 1.0


def adamw(recipe, weights):
    return torch.optim.AdamW(weights, recipe["learning_rate"], weight_decay=0.01, fused=True)


def plain_step(model, recipe, compiled=False, autocast=False):
    weights = list(model.parameters())
    optimizer = adamw(recipe, weights)

    def forward(x, y):
        with torch.autocast("cpu", torch.bfloat16, autocast):
            return loss(model(x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x), y)

    forward = torch.compile(forward) if compiled else forward

    def step(x, y):
        value = forward(x, y)
        value.backward()
        nn.utils.clip_grad_norm_(weights, CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return value.item()

    return step


def clip_across_ranks(own, copied):
    """Clip by the global norm, where each rank has some gradients of its own and some that all have."""
    squares = nn.utils.get_total_norm(own + copied if RANK == 0 else own, foreach=True) ** 2
    dist.all_reduce(squares)
    if squares > CLIP**2:
        torch._foreach_mul_(own + copied, CLIP / squares.sqrt())


def ddp(model, recipe, **options):
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
    return plain_step(model, recipe, **options)


def fsdp2(model, recipe):
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return plain_step(model, recipe)


def dtensor(model, recipe):
    linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    plan = {name: RowwiseParallel() if index % 2 else ColwiseParallel() for index, name in enumerate(linears)}
    parallelize_module(model, init_device_mesh("cpu", (RANKS,)), plan)
    spread = [weight for weight in model.parameters() if isinstance(weight, DTensor)]
    whole = [weight for weight in model.parameters() if not isinstance(weight, DTensor)]
    optimizer = adamw(recipe, [{"params": group} for group in (spread, whole) if group])

    def step(x, y):
        value = loss(model(x), y)
        value.backward()
        own = [weight.grad.to_local() for weight in spread if weight.placements[0].is_shard()]
        copied = [weight.grad.to_local() for weight in spread if not weight.placements[0].is_shard()]
        clip_across_ranks(own, copied + [weight.grad for weight in whole])
        optimizer.step()
        optimizer.zero_grad()
        return value.item()

    return step


def pipelining(model, recipe):
    model.keep_stage(RANK)
    schedule = Schedule1F1B(PipelineStage(model, RANK, RANKS, torch.device("cpu")), recipe["micro_batches"], loss)
    optimizer, tied = adamw(recipe, model.parameters()), model.tokens.weight

    def step(x, y):
        values = []
        schedule.step(x) if RANK == 0 else schedule.step(target=y, losses=values)
        dist.all_reduce(tied.grad)
        clip_across_ranks([weight.grad for weight in model.parameters() if weight is not tied], [tied.grad])
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(values).mean().item() if values else None

    return step


def zero(model, recipe, stage):
    import deepspeed

    # The default buckets of 500M elements would be charged to DeepSpeed's memory, and most of them never used.
    bucket = sum(weight.numel() for weight in model.parameters())
    config = {
        "train_batch_size": recipe["batch_size"],
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket},
        "zero_allow_untested_optimizer": True,
    }
    engine = deepspeed.initialize(model=model, optimizer=adamw(recipe, model.parameters()), config=config)[0]

    def step(x, y):
        value = loss(engine(x), y)
        engine.backward(value)
        engine.step()
        return value.item()

    return step


# How to make a step, and whether each rank takes a part of the batch.
MODES = {
    "threads": (plain_step, False),
    "ddp": (ddp, True),
    "fsdp2": (fsdp2, True),
    "dtensor": (dtensor, False),
    "pipelining": (pipelining, False),
    "zero1": (partial(zero, stage=1), True),
    "zero3": (partial(zero, stage=3), True),
}


def main():
    turns = Turns()
    if RANKS > 1:
        dist.init_process_group("gloo", os.environ["RENDEZVOUS"], rank=RANK, world_size=RANKS)
    mode, *options = turns.mode.split("+")
    make, is_split = MODES[mode]
    step = make(build(turns.recipe, turns.weights()), turns.recipe, **dict.fromkeys(options, True))
    turns.serve(lambda x, y: step(torch.from_numpy(x), torch.from_numpy(y)), *((RANK, RANKS) if is_split else ()))
    if RANKS > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
