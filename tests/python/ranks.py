"""Gloo ranks on loopback that stay up between checks. The fixtures `two` and `four` give them.

    def test_sum(four):
        assert four.run(a_function_of_this_module, 1.5) == [6.0] * 4

The ranks are forked from one server that has imported PyTorch, so only the first start in a process is slow.
"""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback

import torch
import torch.distributed as dist

_PRELOADED = ["torch", "torch._dynamo", "torch._inductor.compile_fx", "torch.distributed.tensor", "pytest", "triton"]
_TIMEOUT_SECONDS = 900


def _serve(rank, world, folder, environment, pipe):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", TORCHINDUCTOR_COMPILE_THREADS="1")
    torch.set_num_threads(1)
    store = dist.FileStore(os.path.join(folder, "store"), world)
    timeout = datetime.timedelta(seconds=_TIMEOUT_SECONDS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timeout)
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            os._exit(0)
        try:
            function, args, kwargs = pickle.loads(request)
            torch.manual_seed(0)
            # Plain pickle copies tensors, where multiprocessing's would share their memory.
            reply = pickle.dumps((True, function(*args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)


class Ranks:
    """`world` processes in one default process group. They start on first use, and again after a failure."""

    def __init__(self, world):
        self.world = world
        self._processes, self._pipes, self._folder = [], [], None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()

    def run(self, function, *args, **kwargs):
        """Calls a module-level function on every rank, seeded alike, and gives the results in rank order."""
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send_bytes(pickle.dumps((function, args, kwargs)))
            return self._collect()
        except BaseException:
            # The other ranks may be waiting in a collective for the one that failed.
            self.stop()
            raise

    def stop(self):
        for process, pipe in zip(self._processes, self._pipes):
            process.kill()
            process.join()
            pipe.close()
        if self._folder:
            self._folder.cleanup()
        self._processes, self._pipes, self._folder = [], [], None

    def _start(self):
        # INGOT_TEST_START=fork saves the server's imports, but is safe only while this process has run no kernels.
        context = multiprocessing.get_context(os.environ.get("INGOT_TEST_START", "forkserver"))
        multiprocessing.set_forkserver_preload(_PRELOADED)
        self._folder = tempfile.TemporaryDirectory(prefix="ranks")
        for rank in range(self.world):
            ours, theirs = context.Pipe()
            arguments = (rank, self.world, self._folder.name, dict(os.environ), theirs)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def _collect(self):
        results, deadline = {}, time.monotonic() + _TIMEOUT_SECONDS
        while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in results]:
            ready = multiprocessing.connection.wait(waiting, max(0.0, deadline - time.monotonic()))
            assert ready, f"only ranks {sorted(results)} of {self.world} answered within {_TIMEOUT_SECONDS} s"
            for pipe in ready:
                rank = self._pipes.index(pipe)
                try:
                    succeeded, results[rank] = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    raise AssertionError(f"rank {rank} died") from None
                assert succeeded, f"rank {rank} of {self.world} failed:\n{results[rank]}"
        return [results[rank] for rank in range(self.world)]
