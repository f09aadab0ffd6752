"""How ranks find each other and learn that one has left or failed.

Every rank listens on its own address and keeps one connection to rank 0, which passes all news on.
Joining happens in the background, so nothing waits for a late rank until it needs that rank.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from autostrategy.backend import process_groups
from autostrategy.comm import environment
from autostrategy.comm.control.wire import Connection, Kind
from autostrategy.comm.environment import Address
from autostrategy.comm.errors import PeerError

T = TypeVar("T")

_NEWS = "news"


class Cause(NamedTuple):
    """The first thing that went wrong in a job."""

    rank: int
    text: str


def _start(target: Callable[..., None], *args: Any) -> None:
    threading.Thread(target=target, args=args, name="autostrategy-network", daemon=True).start()


class Network:
    def __init__(self, rank: int, size: int, on_failure: Callable[[Cause], None]) -> None:
        self.rank, self.size = rank, size
        self.host = environment.own_host()
        self.addresses: dict[int, Address] = {}
        self.left: set[int] = set()
        self.cause: Cause | None = None
        self.closed = False
        self._on_failure = on_failure
        self._changed = threading.Condition()
        self._news: dict[int, Connection] = {}
        self._callers: dict[tuple[str, int], Connection] = {}
        self._joining = threading.Lock()
        self._token = ""
        self._store_key = f"autostrategy/rank0/{environment.job_name()}"
        self._listener = socket.create_server((self.host, 0), backlog=max(size, 128))
        self._address: Address = self._listener.getsockname()
        if rank == 0:
            self._publish()
        else:
            _start(self._join)

    def wait_for(self, ready: Callable[[], T], seconds: float) -> T:
        """The value of `ready` once news has made it true, or after this time."""
        with self._changed:
            return self._changed.wait_for(ready, seconds)

    def call(self, rank: int, purpose: str) -> Connection:
        """A new connection to a rank that has joined."""
        return self._call(self.addresses[rank], purpose)

    def caller(self, rank: int, purpose: str) -> Connection | None:
        """The connection that a rank has opened to this one, if it has."""
        return self._callers.get((purpose, rank))

    def check(self) -> None:
        """Raise if waiting for other ranks has become pointless."""
        if self.cause:
            raise PeerError(self.cause.text)
        if self.closed:
            raise PeerError(f"rank {self.rank} is exiting")

    def lost(self, rank: int, what: str) -> PeerError:
        """The error for a rank whose connection has ended. The reason travels apart, so wait a little."""
        self.wait_for(lambda: self.cause or rank in self.left, 2)
        return self.fail(Cause(rank, f'rank {rank} exited while rank {self.rank} waited for it in "{what}"'))

    def fail(self, cause: Cause) -> PeerError:
        """End the job, and return the error for its first cause, which may be an earlier one."""
        if self.rank != 0 and not self.cause and self.wait_for(lambda: self._news, 2) and 0 not in self.left:
            # Rank 0 decides which cause came first.
            self._news[0].send(Kind.FAILED, body=json.dumps(cause).encode())
            self.wait_for(lambda: self.cause, 2)
        return PeerError(self._record(cause).text)

    def close(self) -> None:
        """Tell the others that this rank is exiting."""
        if not self.cause:
            # Ranks that have yet to join could never find each other, or learn that this one has gone.
            needed = self.size - 1 if self.rank == 0 else 1
            self.wait_for(lambda: len(self._news) >= needed or self.cause, 10 if self.rank == 0 else 1)
        self.closed = True
        # A thread that comes back from Paddle's code while the interpreter shuts down aborts the process.
        self._joining.acquire(timeout=2)
        with self._changed:
            self._tell(Kind.LEFT, self.rank)
            self._store = None

    def _publish(self) -> None:
        self._token = secrets.token_hex(16)
        self.addresses[0] = self._address
        host, port = environment.store_address()
        try:
            self._store, _ = process_groups.serve_store(host, port)
        except OSError as error:
            text = f"rank 0 cannot use port {port}, which the launcher gave it: {error}"
            if environment.is_adopted():
                text += "; set PADDLE_MASTER=ADDRESS:PORT, where PORT and the next are free"
            raise OSError(text) from None
        self._store.set(self._store_key, json.dumps([self._address, self._token]))
        _start(self._accept)

    def _join(self) -> None:
        store_address = environment.store_address()
        # Paddle's client would retry only every 3 s, and give up after 15 minutes.
        while not _is_listening(store_address):
            time.sleep(0.05)
        with self._joining:
            try:
                (host, port), self._token = json.loads(process_groups.open_store(*store_address).get(self._store_key))
                _start(self._accept)
                connection = self._call((host, port), _NEWS)
            except (OSError, RuntimeError, ValueError) as error:
                self._record(Cause(0, f"rank {self.rank} lost rank 0 while joining the job: {error}"))
                return
            with self._changed:
                self._news[0] = connection
                self._changed.notify_all()
        self._follow(0, connection)

    def _call(self, address: Address, purpose: str) -> Connection:
        connection = Connection.to(address)
        hello = json.dumps([self.rank, purpose, self._address]).encode()
        connection.send(Kind.HELLO, self._token.encode(), hello)
        return connection

    def _accept(self) -> None:
        while True:
            with contextlib.suppress(ConnectionError):
                # A thread each, so that a caller that says nothing holds nobody up.
                _start(self._admit, Connection(self._listener.accept()[0]))

    def _admit(self, connection: Connection) -> None:
        try:
            hello = connection.receive(max_body=4096)
        except OSError:
            hello = None
        if not hello or not hmac.compare_digest(hello.label, self._token.encode()):
            connection.close()
            return
        rank, purpose, (host, port) = json.loads(hello.body)
        with self._changed:
            self._changed.notify_all()
            if purpose != _NEWS:
                self._callers[purpose, rank] = connection
                return
            self._welcome(rank, (host, port), connection)
        self._follow(rank, connection)

    def _welcome(self, rank: int, address: Address, connection: Connection) -> None:
        """On rank 0: announce a new rank, and give it the news that it has missed."""
        self.addresses[rank] = address
        self._tell(Kind.JOINED, [(rank, address)])
        self._news[rank] = connection
        missed: list[tuple[Kind, Any]] = [(Kind.JOINED, list(self.addresses.items()))]
        missed += [(Kind.FAILED, self.cause)] if self.cause else []
        missed += [(Kind.LEFT, gone) for gone in self.left]
        for kind, value in missed:
            connection.send(kind, body=json.dumps(value).encode())
        if len(self.addresses) == self.size:
            self._store = None  # it listens on every interface, so it goes as soon as it can

    def _tell(self, kind: Kind, value: Any) -> None:
        for connection in self._news.values():
            connection.send(kind, body=json.dumps(value).encode())

    def _follow(self, rank: int, connection: Connection) -> None:
        """Take in the news from one connection until it ends."""
        connection.keep_alive()
        with contextlib.suppress(OSError):
            while True:
                if connection.wait(3600):
                    frame = connection.receive()
                    self._learn(frame.kind, json.loads(frame.body))
        if rank not in self.left and not self.closed:
            text = f"rank {rank} died without reporting an error: it was killed, crashed or lost its network"
            self._record(Cause(rank, text))

    def _learn(self, kind: int, value: Any) -> None:
        with self._changed:
            if kind == Kind.FAILED:
                self._record(Cause(*value))
            elif kind == Kind.JOINED:
                self.addresses.update({rank: (host, port) for rank, (host, port) in value})
            elif kind == Kind.LEFT:
                self.left.add(value)
                if self.rank == 0:
                    self._tell(Kind.LEFT, value)
            self._changed.notify_all()

    def _record(self, cause: Cause) -> Cause:
        with self._changed:
            if self.cause is None:
                self.cause = cause
                if self.rank == 0:
                    self._tell(Kind.FAILED, cause)
                self._on_failure(cause)
                self._changed.notify_all()
            return self.cause


def _is_listening(address: Address) -> bool:
    try:
        with socket.create_connection(address, 5) as probe:
            # Calling a closed local port often enough ends in a socket that is connected to itself.
            return probe.getsockname() != probe.getpeername()
    except OSError:
        return False
