"""Background threads for communication that overlaps computation."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from autostrategy.backend import process_groups

T = TypeVar("T")


class CommThread:
    """A thread in eager mode that runs functions in order. It is a daemon, unlike an executor's threads,
    which would keep a failed rank alive while they wait for its peers."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        threading.Thread(target=self._work, name=f"autostrategy-{name}", daemon=True).start()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._queue.put((function, future))
        return future

    def _work(self) -> None:
        process_groups.make_thread_eager()
        while True:
            # A call of its own, so that an idle thread holds on to no tensors.
            _run(*self._queue.get())


def _run(function: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
