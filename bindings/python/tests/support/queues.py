"""A transport written in Python, for ranks that are threads."""

import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from meshmuon import Mesh


class QueueTransport:
    def __init__(self, rank, queues):
        self.rank = rank
        self.queues = queues
        self.fault = None
        self.aborted = threading.Event()
        self.waiting = threading.Event()

    def exchange(self, tag, sends, receives, timeout):
        if self.fault:
            raise self.fault
        for peer, memory in sends:
            self.queue(self.rank, peer, tag).put(bytes(memory))
        for peer, memory in receives:
            memory[:] = self.take(self.queue(peer, self.rank, tag), time.monotonic() + timeout)

    def abort(self):
        self.aborted.set()

    def queue(self, *key):
        return self.queues.setdefault(key, queue.SimpleQueue())

    def take(self, source, deadline):
        while not self.aborted.is_set():
            try:
                return source.get(timeout=0.01)
            except queue.Empty:
                self.waiting.set()
                if time.monotonic() > deadline:
                    raise TimeoutError("nothing came") from None
        raise ConnectionAbortedError


def pair(body, timeout=60):
    """Two transports, and the results of `body(mesh)` on their ranks."""
    queues = {}
    transports = [QueueTransport(rank, queues) for rank in range(2)]

    def run(transport):
        options = {"rank": transport.rank, "timeout": timeout, "num_threads": 1}
        return body(Mesh.from_transport(transport, {"dp": 2}, **options))

    with ThreadPoolExecutor(2) as pool:
        return transports, list(pool.map(run, transports))
