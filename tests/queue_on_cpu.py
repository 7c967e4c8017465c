"""A stand-in for `watch.queued_on`, so that the guards on NCCL run without a GPU."""

import threading


class Queue:
    """NCCL's side: gloo moves the data, and what is marked while `stuck` never seems to end."""

    stuck, aborted = False, threading.Event()

    def __init__(self, device, groups):
        self.hangs, self.abort = False, self.aborted.set

    def attach(self):
        pass

    def mark(self, *streams):
        self.hangs = Queue.stuck

    def busy(self):
        return self.hangs and not self.aborted.is_set()
