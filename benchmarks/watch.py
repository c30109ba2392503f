"""The CPU time of `rankwise watch` on a running job of 1,024 ranks, and how soon it announces a hang.

python benchmarks/watch.py [RANKS [SECONDS]]
"""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from rankwise.logging._model.records import Group, Timing
from rankwise.logging._model.settings import STUCK_AFTER_SECONDS
from rankwise.logging._storage.format import state_of, with_checksum
from rankwise.logging._storage.live import LiveFile
from rankwise.logging._storage.writer import PERIOD_SECONDS
from support.synthetic import Plan, rank_log, simulate, write_run

LATE, STEPS_BEFORE, CALLS_PER_STEP = 3, 250, 4


class Replay:
    """One synthetic rank, whose log is written as time passes in the way that a real rank writes it."""

    def __init__(self, run: Path, log, hangs_at_step: int) -> None:
        self.log, self.path = log, run / f"rank{log.identity.rank}.json"
        self.live = LiveFile(self.path.with_suffix(".live"), log.identity.world_size / 256, is_local=True)
        self.running = state_of(dataclasses.replace(log, status="running"), untallied="")
        self.zero = int(log.calls["end"][STEPS_BEFORE * CALLS_PER_STEP])
        self.stop = 1 + hangs_at_step * CALLS_PER_STEP
        calls = log.calls[: self.stop + (log.identity.rank != LATE)].copy()
        calls["end"][self.stop :], calls["timing"][self.stop :], calls["lead_us"][self.stop :] = (
            0,
            Timing.UNFINISHED,
            0,
        )
        groups = [Group(group.name, group.ranks) for group in log.groups]
        hung = rank_log(log.identity.rank, log.identity.world_size, calls, groups)
        self.hung = self.running | {key: state_of(hung)[key] for key in ("groups", "unfinished")}
        self.hangs_after = (int(log.calls["start"][self.stop]) - self.zero) / 1e9

    def write(self, began: int, is_released: bool) -> dict:
        now = self.zero + time.time_ns() - began
        written = int(np.searchsorted(self.log.calls["end"], now))
        is_hung = now >= self.log.calls["start"][self.stop] and not is_released
        written = self.stop if is_hung else written
        state = {"taken_at": now, "clock_origin": began - self.zero, "written": written}
        self.live.write(state := (self.hung if is_hung else self.running) | state, written)
        return state


def cpu_seconds(process: psutil.Process) -> float:
    return sum(sum(own.cpu_times()[:2]) for own in (process, *process.children()))


def main(size: int = 1024, seconds: int = 300) -> None:
    steps = STEPS_BEFORE + seconds
    plan = Plan(
        data=size,
        per_host=8,
        buckets=CALLS_PER_STEP,
        steps=steps + 60,
        step_ms=800,
        delays_in="input",
        delays={LATE: lambda _: 200},
    )
    psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (size + 1024, size + 1024))
    with tempfile.TemporaryDirectory() as folder:
        run = write_run(Path(folder), logs := simulate(plan))
        ranks = [Replay(run, log, steps) for log in logs]
        began, released, done = time.time_ns(), threading.Event(), threading.Event()
        for rank in ranks:
            rank.path.write_bytes(with_checksum(rank.write(began, False) | {"has_live": True}))

        def write() -> None:
            while not done.is_set():
                due = time.monotonic() + PERIOD_SECONDS
                for rank in ranks:
                    rank.write(began, released.is_set())
                done.wait(due - time.monotonic())

        (writer := threading.Thread(target=write, daemon=True)).start()
        command = [sys.executable, "-m", "rankwise"]
        flags = ["--json", "--prometheus", f"{folder}/report.prom"]
        watch, started = (
            psutil.Popen([*command, "watch", folder, *flags], stdout=subprocess.PIPE),
            time.time(),
        )

        def until(status: str) -> dict:
            return next(summary for summary in map(json.loads, watch.stdout) if summary["status"] == status)

        try:
            assert until("running")["findings"][0]["ranks"] == [LATE]
            print(f"{size:,} ranks. The first summary took {cpu_seconds(watch):.1f} s of CPU.")
            hung = until("hung")
            stuck_at = began / 1e9 + min(rank.hangs_after for rank in ranks) + STUCK_AFTER_SECONDS
            print(f"The hang was announced {time.time() - stuck_at:.1f} s after it counted as stuck.")
            assert [problem["ranks"] for problem in hung["problems"]] == [[LATE]], hung["problems"]
            time.sleep(5)
            released.set()
            released_at = time.time()
            until("running")
            print(f"Its end was announced after {time.time() - released_at:.1f} s.")
            used, length = cpu_seconds(watch), time.time() - started
            memory = sum(own.memory_full_info().pss for own in (watch, *watch.children()))
            print(f"In all, {used:.1f} s of CPU in {length:.0f} s: {used / length:.1%} of a core.")
            print(f"It holds {memory / 2**20:.0f} MB.")
            report = subprocess.Popen([*command, "report", folder], stdout=subprocess.DEVNULL)
            print(f"One `rankwise report` takes {sum(os.wait4(report.pid, 0)[2][:2]):.1f} s of CPU.")
        finally:
            watch.terminate()
            done.set()
            writer.join()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
