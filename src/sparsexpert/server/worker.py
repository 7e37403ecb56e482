"""The thread that runs the engine, so that the event loop stays free to answer."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from sparsexpert.kernels.threads import set_torch_threads, thread_count
from sparsexpert.runtime.engine import Engine, Request

#: Is called from the worker's thread with a request's count of tokens and why it ended, if it has.
Listener = Callable[[int, str | None], None]


class Worker:
    """Steps an engine for as long as it has requests."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._listeners = engine, dict[Request, Listener]()
        self._inbox: SimpleQueue[tuple[Request, Listener] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=[thread_count()], daemon=True)
        self._thread.start()

    def submit(self, request: Request, listener: Listener) -> None:
        """Add a request. If a step raises, the requests in it end with the name of the exception."""
        self._inbox.put((request, listener))

    def close(self) -> None:
        """End the thread after its current step."""
        self._inbox.put(None)
        self._thread.join()

    def _step(self) -> None:
        told = {request: len(request.tokens) for request in self._listeners}
        try:
            moved = self._engine.step()
        except Exception as error:  # such as running out of memory; its text could hold a prompt
            moved = list(self._engine.running)
            for request in moved:
                request.finish = request.finish or type(error).__name__
            self._engine.release_finished()
        for request in moved:
            for count in range(told[request] + 1, len(request.tokens)):  # a draft that was accepted
                self._listeners[request](count, None)
            self._listeners[request](len(request.tokens), request.finish)
        for request in [request for request in self._listeners if request.finish]:
            del self._listeners[request]

    def _run(self, threads: int) -> None:
        set_torch_threads(threads)  # OpenMP keeps the count for each thread
        while True:
            while not (self._listeners and self._inbox.empty()):
                if (item := self._inbox.get()) is None:
                    return
                self._engine.waiting.append(item[0])
                self._listeners[item[0]] = item[1]
            self._step()
