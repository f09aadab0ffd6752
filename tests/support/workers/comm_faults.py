"""Ways for a job to end. The first argument names one."""

import json
import os
import signal
import socket
import sys
import time

import paddle

from autostrategy.comm import launched, world
from autostrategy.comm.control import wire

rank, size = launched()
last = size - 1


def reduce(ranks=None, what="gradients"):
    ranks = ranks or tuple(range(size))
    ones = paddle.ones([100_000])
    world().group(ranks).all_reduce(ones, what)
    assert ones.numpy()[-1] == len(ranks)


def go_on_until(fault):
    reduce()
    for step in range(100_000):
        if rank == last and step == 3:
            fault()
        reduce()


def faulty_loader():
    raise KeyError("the first cause")


def raises():
    go_on_until(faulty_loader)


def raises_while_others_are_busy():
    reduce()
    if rank == last:
        faulty_loader()
    time.sleep(300)


def raises_before_joining():
    if rank == last:
        faulty_loader()
    reduce()


def exits():
    go_on_until(lambda: sys.exit("the disk is full"))


def is_killed():
    def die():
        if os.fork() == 0:  # like a data loader's worker, which inherits every socket
            time.sleep(8)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    go_on_until(die)


def runs_forever():
    reduce()
    print("running")
    if rank == last:
        time.sleep(300)
    reduce()


def is_late():
    """Two waits outlast the 30 s of gloo: for rank 1 to start, and for rank 2 in a connected group."""
    if rank == 0:
        reduce((0, 2))
        reduce((0, 1))
    elif rank == 1:
        time.sleep(35)
        reduce((0, 1))
    elif rank == 2:
        reduce((0, 2))
        reduce((2, 3))
        time.sleep(33)
        reduce((2, 3))
    else:
        reduce((2, 3))
        reduce((2, 3))
    reduce()


def first_rank_leaves_first():
    world()
    if rank:
        time.sleep(2)
        reduce(tuple(range(1, size)))


def first_rank_leaves_last():
    reduce()
    if rank == 0:
        world().link(last, 0).recv([paddle.zeros([3])], "parting gift")
        time.sleep(3)
    elif rank == last:
        world().link(last, 0).send_later([paddle.ones([3])], "parting gift")


def uses_paddles_groups(order):
    def theirs():
        paddle.distributed.init_parallel_env()
        ones = paddle.ones([2])
        paddle.distributed.all_reduce(ones)
        assert ones.tolist() == [size, size]

    for step in [theirs, reduce, theirs] if order == "before" else [world, theirs, reduce, theirs]:
        step()


def starts_in_static_mode():
    ones = paddle.ones([1000])
    paddle.enable_static()
    if rank == 0:
        time.sleep(1)
    world().group(tuple(range(size))).all_reduce(ones, "gradients")
    assert not paddle.in_dynamic_mode() and ones.numpy()[0] == size


def meets_a_stranger():
    """A caller without the token is hung up on, and cannot pass for a rank."""
    address = world()._network._address
    assert address[0] == "127.0.0.1"
    silent = socket.create_connection(address)
    stranger = wire.Connection.to(address)
    stranger.send(wire.Kind.HELLO, b"0" * 32, json.dumps([last, "news", address]).encode())
    try:
        stranger.receive()
    except ConnectionError:
        reduce()
        print("hung up")
    silent.close()


def misses_a_rank_at_the_start():
    if rank == last:
        time.sleep(300)
    world().timeout = 1
    reduce()


def succeeds():
    reduce()
    print("rank", rank, "of", size, *sys.argv[2:])


if __name__ == "__main__":
    scenario, _, argument = sys.argv[1].partition(":")
    globals()[scenario](*filter(None, [argument]))
