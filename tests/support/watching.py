"""Running `rankwise watch` as a user does, beside real ranks that hang on demand."""

import json
import os
import subprocess
import sys
import time

from support.launcher import wait_until


class Watch:
    def __init__(self, folder, *arguments):
        self._out, self._err = folder / "watch.out", folder / "watch.err"
        command = [sys.executable, "-m", "rankwise", "watch", *map(str, arguments)]
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(command, cwd=folder, stdout=out, stderr=err)

    def lines(self):
        return self._out.read_text().split("\n")[:-1]

    def errors(self):
        return self._err.read_text()

    def statuses(self):
        return [json.loads(line)["status"] for line in self.lines()]

    def until(self, condition, what):
        wait_until(lambda: condition() or self.process.poll() is not None, what)
        assert condition(), (what, self.lines(), self.errors())

    def close(self):
        self.process.kill()
        self.process.wait()


def start(log_dir):
    import torch

    import rankwise.comm as dist

    dist.configure(log_dir=log_dir)
    dist.init_distributed(verbose=False)
    for _ in range(3):
        dist.all_reduce(torch.ones(4))


def work(folder):
    """Make calls until the file `stop` exists. Rank 1 stays away for as long as the file `hang` does."""
    import torch

    import rankwise.comm as dist

    stop = torch.zeros(1)
    while not stop.item():
        while dist.get_rank() == 1 and (folder / "hang").exists():
            time.sleep(0.05)
        time.sleep(0.02)
        stop += (folder / "stop").exists()
        dist.all_reduce(stop)
    dist.destroy_process_group()
    os._exit(0)
