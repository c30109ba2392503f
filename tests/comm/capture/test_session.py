"""The session: programs with no process group, its one thread, and its patches of torch."""

import itertools
import json
import os
import subprocess
import sys
import threading
import types

import pytest
import torch

import rankwise.comm as dist
from rankwise._capture.patching import wrap
from rankwise._common.background import Background
from rankwise.cli import main

TRAINER = """
import threading, time, torch

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        time.sleep(0.1)
        return torch.ones(2)

class Model(torch.nn.Linear):
    def forward(self, batch, seconds):
        time.sleep(seconds)
        return super().forward(batch).sum()

def main():
    time.sleep(0.5)
    model = Model(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, batch in enumerate(torch.utils.data.DataLoader(Data())):
        model(batch, 0.02).backward()
        optimizer.step()
        if step % 10 == 5:
            with torch.no_grad():
                model(batch, 0.4)
    torch.save(model.state_dict(), "model.pt")
    for thread in threading.enumerate():
        thread is threading.current_thread() or thread.join()
"""
COMMAND = "import sys\nfrom trainer.cli import main\nif __name__ == '__main__':\n    sys.exit(main())\n"


@pytest.mark.slow
def test_an_installed_trainer_with_no_group_gets_a_report_that_adds_up(tmp_path, capsys):
    for name, text in {"site-packages/trainer/cli.py": TRAINER, "bin/train": COMMAND}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    env = os.environ | {"RANKWISE_LOG_DIR": "logs", "PYTHONPATH": str(tmp_path / "site-packages")}
    subprocess.run([sys.executable, tmp_path / "bin/train"], cwd=tmp_path, env=env, check=True, timeout=120)

    assert main(["report", str(tmp_path / "logs"), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    times = summary["time_s"]
    assert (summary["status"], summary["steps"]["count"], summary["stragglers"]) == ("finished", 20, None)
    assert times.pop("total") == pytest.approx(sum(times.values()))
    least = {"start_up": 0.5, "input": 1.85, "evaluation": 0.75, "checkpoint": 0}
    assert all(times[name] > seconds for name, seconds in least.items()), times
    first = summary["findings"][0]
    assert (first["cause"], first["where"]) == ("input", "trainer/cli.py:9 in __getitem__")

    assert main(["report", str(tmp_path / "logs")]) == 0
    text = capsys.readouterr().out.lower()
    assert not [word for word in ("straggler", "gbps", "communication", "rank") if word in text], text


def test_a_process_that_only_imports_torch_opens_no_log_and_starts_no_thread(tmp_path):
    code = "import _thread, torch; next(iter(torch.utils.data.DataLoader([1]))); assert not _thread._count()"
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"RANKWISE_LOG_DIR": str(tmp_path)}, check=True
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("backend", [None, "shm"])
def test_no_thread_of_ours_is_there_to_be_joined(ranks, backend):
    def run():
        dist.configure(enabled=True)
        dist.all_reduce(torch.ones(1), async_op=True).wait()
        return [thread.name for thread in threading.enumerate()]

    assert ranks(2, backend).run(run) == [["MainThread"]] * 2


def test_a_task_that_blocks_does_not_hold_up_the_others():
    background, blocked, released, ran = Background(), *(threading.Event() for _ in range(3))
    background.schedule(lambda: (blocked.set(), released.wait(60), float("inf"))[-1])
    assert blocked.wait(60)
    for _ in range(300):  # as a program's calls would
        background.schedule(lambda: (ran.set(), float("inf"))[-1])
        if ran.wait(0.1):
            break
    assert ran.is_set()
    released.set()
    background.stop()


def test_no_turn_is_lost_however_soon_it_is_due():
    background, done, turns = Background(), threading.Event(), itertools.count()

    def task():
        if (turn := next(turns)) < 5000:
            background.schedule(lambda: float("inf"))
            return turn % 40 * 1e-6
        done.set()
        return float("inf")

    background.schedule(task)
    assert done.wait(60)
    background.stop()


def test_a_wrapper_that_another_library_added_later_stays_and_ours_is_not_doubled():
    def ours(original):
        return lambda: ["ours", *original()]

    module = types.ModuleType("library")
    module.function = original = list
    wrap((module, "function", ours))()
    assert module.function is original

    undo, inner = wrap((module, "function", ours)), module.function
    module.function = lambda: ["theirs", *inner()]
    undo()
    undo = wrap((module, "function", ours))
    assert module.function() == ["theirs", "ours"]
    module.function = inner
    undo()
    assert module.function is original
