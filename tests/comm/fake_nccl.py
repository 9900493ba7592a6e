"""Stands in for NCCL on CPUs: torch's real batch calls over gloo, under NCCL's rules.

As on a CUDA stream, a rank's batches run one after another, and one ends only when each of its
sends and receives has been matched. Starting a batch does not block. An unmatched or misordered
transfer therefore hangs here as it would there.
"""

import queue
import threading
from concurrent.futures import Future

import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

from fastkl.comm.transport import nccl


class Batch(Future):
    is_completed = Future.done

    def wait(self):
        assert self.done(), "this would block the compute stream on a batch that may never end"
        self.result()


class FakeNccl:
    """Installs itself, in a rank's own process."""

    def __init__(self, gpu):
        self.groups, self.timeouts, self.batches, self.aborts = [], [], 0, 0
        self.before_batch = lambda: None
        self.watchdog = ErrorType.SUCCESS
        dist.ProcessGroupGloo.get_error = lambda _: self.watchdog
        self._stream = queue.SimpleQueue()
        self._real_new_group, self._real_batch = dist.new_group, dist.batch_isend_irecv
        dist.new_group, dist.batch_isend_irecv = self._new_group, self._start
        dist.distributed_c10d._abort_process_group = self._abort
        # What torch reports after a bare init_process_group() on a machine with a GPU.
        dist.get_backend = lambda: "undefined"
        dist.get_backend_config = lambda: "cuda:nccl"
        nccl.gpu_identity = lambda device: gpu
        threading.Thread(target=self._run, daemon=True).start()

    def _new_group(self, backend, timeout):
        assert backend == "nccl"
        self.timeouts.append(timeout.total_seconds())
        self.groups.append(self._real_new_group(backend="gloo", timeout=timeout))
        return self.groups[-1]

    def _start(self, operations):
        assert threading.current_thread() is threading.main_thread()
        assert not self.aborts
        assert all([op.group] == self.groups and op.tensor.numel() for op in operations)
        self.before_batch()
        self.batches += 1
        self._stream.put((batch := Batch(), operations))
        return [batch]

    def _run(self):
        while True:
            batch, operations = self._stream.get()
            try:
                for work in self._real_batch(operations):
                    work.wait()
            except Exception as error:
                batch.set_exception(error)
            else:
                batch.set_result(None)

    def _abort(self, group):
        assert threading.current_thread() is threading.main_thread()
        assert [group] == self.groups
        self.aborts += 1
