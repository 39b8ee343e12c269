"""Ranks that run one test after another, since starting CUDA takes longer than most tests."""

import multiprocessing
import os
import sys
import traceback
from multiprocessing.connection import wait

import ranks

SPAWN = multiprocessing.get_context("spawn")


def redirect_to(file):
    for stream in (sys.stdout, sys.stderr):
        os.dup2(file.fileno(), stream.fileno())


def _serve(rank, pipe):
    while True:
        function, arguments, environment, output = pipe.recv()
        os.environ.clear()
        os.environ.update(environment, NCCL_HOSTID=f"rank-{rank}")
        with open(output, "a") as file:
            redirect_to(file)
        try:
            pipe.send(function(rank, *arguments))
        except Exception:
            traceback.print_exc()
            pipe.send(None)


class LastingRanks:
    def __init__(self, size):
        self.size, self.members = size, []

    def _start(self):
        for rank in range(self.size):
            ours, theirs = SPAWN.Pipe()
            process = SPAWN.Process(target=_serve, args=(rank, theirs), daemon=True)
            process.start()
            theirs.close()
            self.members.append((process, ours))

    def run(self, function, arguments, output):
        """The ranks' results, or None if one raises, dies or hangs. The next run then starts anew.

        They get this process's environment, and print to the file that `output` names.
        """
        if not self.members:
            self._start()
        pipes, results = [pipe for _, pipe in self.members], []
        for pipe in pipes:
            pipe.send((function, arguments, dict(os.environ), output))
        while pipes and None not in results:
            ready = wait(pipes, ranks.SECONDS)
            try:
                results.append(pipes.pop(pipes.index(ready[0])).recv() if ready else None)
            except (EOFError, ConnectionError):
                results.append(None)
        if None in results:
            self.end()
            return None
        return results

    def end(self):
        for process, _ in self.members:
            process.kill()
            process.join()
        self.members = []
