"""A logger that is fed made-up calls, with no job behind it."""

import time

from rankwise.logging import CommsLogger
from rankwise.logging._operations import CODES
from rankwise.logging._recorder import BATCH, Recorder
from rankwise.logging._records import Group, Timing
from rankwise.logging._runtime import Alone


class Feed:
    def __init__(self, window):
        self.recorder = Recorder(window)
        self.recorder.groups.append(Group("0", (0, 1, 2, 3)))
        self.logger = CommsLogger._attached(self.recorder, Alone())

    def add(self, nbytes, latency_ns, name=None):
        op, start = CODES["all_reduce"], time.perf_counter_ns()
        code = op if name is None else self.recorder.name_code(name, op)
        end, timing = (start + latency_ns, Timing.HOST) if latency_ns else (0, Timing.UNFINISHED)
        self.recorder.fresh.append(
            call := [end, start, 0, nbytes, 0, -1, 0, 0, 0, 0, code, 0, op, timing, 0, 0]
        )
        if len(self.recorder.fresh) >= BATCH:
            self.recorder.fold()
        return call

    def rows(self):
        return self.logger.log_all(print_log=False, return_dict=True)["summary"]
