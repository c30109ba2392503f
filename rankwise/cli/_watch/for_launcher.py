"""The process through which `rankwise run --log_dir` reads its job's logs. It prints each text as JSON."""

import contextlib
import json
import os
import select
import shlex
import sys
from datetime import datetime
from pathlib import Path

from rankwise._common import words
from rankwise._common.errors import InputError
from rankwise.cli._watch.monitor import Monitor
from rankwise.cli._watch.news import Announcer
from rankwise.logging._analysis.hangs.evidence import last_heard
from rankwise.logging._analysis.hangs.root_causes import problems_of
from rankwise.logging._analysis.matching import channels_of
from rankwise.logging._model.settings import STUCK_AFTER_SECONDS
from rankwise.logging._model.summary import Problem, RunMetadata
from rankwise.logging._render.problems import stack_lines
from rankwise.logging._storage.format import RUN_NAME, job_mark
from rankwise.logging._storage.reader import read_run


def main(arguments: list[str]) -> int:
    """The arguments are `follow` or `explain`, the log folder, and the job's start time, size and id."""
    task, log_dir, began, world_size, job_id = arguments
    job = _Job(Path(log_dir), float(began), int(world_size), job_id)
    with contextlib.suppress(BrokenPipeError):
        job.follow() if task == "follow" else _say(job.explain())
    return 0


class _Job:
    def __init__(self, log_dir: Path, began: float, world_size: int, job_id: str) -> None:
        self._log_dir, self._began, self._world_size, self._id = log_dir, began, world_size, job_id

    def follow(self) -> None:
        """Report each hang and its end, until the launcher closes standard input."""
        announcer, was_hung = Announcer(), False
        with contextlib.closing(Monitor(self._log_dir, STUCK_AFTER_SECONDS, findings=False)) as monitor:
            while not select.select([sys.stdin], [], [], 0)[0]:
                if (news := announcer.news(state := monitor.next())) is None:
                    continue
                status, about = news.summary.status, news.summary.metadata
                assert isinstance(about, RunMetadata)
                heard = datetime.fromisoformat(about.timestamp).timestamp()
                if state.ended or not self._is_ours(heard, about.world_size, Path(about.run)):
                    continue
                if status == "hung" and (news.problems or not was_hung):
                    problems = news.problems if was_hung else news.summary.problems
                    _say(_account("The job is hung, and is left running.", problems, Path(about.run)))
                elif status == "running" and was_hung:
                    _say("The job is running again.")
                for note in news.notes:
                    _say(words.printable(note))
                was_hung = status == "hung"

    def explain(self) -> str:
        """What the logs say of a job whose ranks have all ended."""
        try:
            run = read_run(self._log_dir, has_ended=True)
            if not self._is_ours(max(map(last_heard, run.job.logs)) / 1e9, run.job.world_size, run.folder):
                return f"No diagnosis: the newest run in {self._log_dir} is not this job's."
        except InputError:
            return f"No diagnosis: no rank left a log that can be read in {self._log_dir}."
        problems = problems_of(run.job, channels_of(run.job), run.stuck_after)
        title = "From the communication logs:" if problems else "The communication logs single out no rank."
        return _account(title, problems, run.folder, *run.faults)

    def _is_ours(self, heard: float, world_size: int, folder: Path) -> bool:
        """The hosts' clocks may differ, so a run's name settles it, unless the job's id is its address."""
        is_named = RUN_NAME.fullmatch(folder.name)
        if world_size != self._world_size or (is_named and not folder.name.endswith(job_mark(self._id))):
            return False
        is_first = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"  # all attempts share the id
        return bool(is_named and is_first and ":" not in self._id) or heard >= self._began


def _account(title: str, problems: tuple[Problem, ...], folder: Path, *faults: str) -> str:
    lines = [line for own in problems for line in (own.message, *(f"  {text}" for text in stack_lines(own)))]
    lines += [*faults, f"More: rankwise report {shlex.quote(str(folder))}"]
    return "\n  ".join([title, *map(words.printable, lines)])


def _say(text: str) -> None:
    print(json.dumps(text), flush=True)
