"""What `paddle.distributed.launch` tells a rank through its environment. Other launchers are translated to it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import struct

from autostrategy.errors import LaunchError
from autostrategy.launch import launchers
from autostrategy.utils.host import cores

Address = tuple[str, int]

_SIOCGIFADDR = 0x8915


def launched() -> tuple[int, int]:
    """This process's rank and the number of ranks: (0, 1) without a launcher. Starts nothing."""
    launchers.adopt()
    size = int(os.environ.get("PADDLE_TRAINERS_NUM") or 1)
    return (int(os.environ.get("PADDLE_TRAINER_ID") or 0), size) if size > 1 else (0, 1)


def has_own_core() -> bool:
    """Whether this host has a core for each of its ranks."""
    return int(os.environ.get("PADDLE_LOCAL_SIZE") or 1) <= cores()


def _addresses(variable: str) -> list[Address]:
    if not os.environ.get(variable):
        raise LaunchError(
            f"PADDLE_TRAINERS_NUM asks for several ranks, but {variable} is not set; "
            "start the job with python -m paddle.distributed.launch"
        )
    pairs = (entry.rsplit(":", 1) for entry in os.environ[variable].split(","))
    return [(host, int(port)) for host, port in pairs]


def store_address() -> Address:
    """Where rank 0 serves the store through which the ranks find it.

    The launcher sets a port aside for each rank, which eager Paddle never uses. Taking one of those leaves
    PADDLE_MASTER to `init_parallel_env`, whose store blocks until every rank has come.
    """
    if is_adopted():
        host, port = _addresses("PADDLE_MASTER")[0]
        return host, port + 1
    endpoints = _addresses("PADDLE_TRAINER_ENDPOINTS")
    host, port = [endpoint for endpoint in endpoints if endpoint[0] == endpoints[0][0]][-1]
    taken = os.environ.get("PADDLE_MASTER") == f"{host}:{port}"
    return socket.gethostbyname(host), port + taken


def is_adopted() -> bool:
    """Whether a launcher other than Paddle's started this rank. Such a job has PADDLE_MASTER's port and the next."""
    return launchers.JOB in os.environ and "PADDLE_TRAINER_ENDPOINTS" not in os.environ


def job_name() -> str:
    """What tells this job from another that was given the same port."""
    return os.environ[launchers.JOB] if is_adopted() else ""


def own_host() -> str:
    """The address at which other ranks reach this one."""
    host = socket.gethostbyname(_addresses("PADDLE_CURRENT_ENDPOINT")[0][0])
    first = store_address()
    if _is_loopback(host) and not _is_loopback(first[0]):
        # Without --host the launcher resolves the host's name, which many systems map to loopback.
        with socket.socket(type=socket.SOCK_DGRAM) as route:
            route.connect(first)  # looks the route up and sends nothing
            return route.getsockname()[0]
    return host


def _is_loopback(host: str) -> bool:
    return host.startswith("127.")


def choose_interface(host: str) -> None:
    """Make gloo listen at this address; left alone, it takes whatever the host's name resolves to."""
    if interface := _interface_of(host):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _interface_of(host: str) -> str | None:
    """The network interface that has this address."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                address = socket.inet_ntoa(reply[20:24])
                if address == host or (_is_loopback(address) and _is_loopback(host)):
                    return name
    return None
