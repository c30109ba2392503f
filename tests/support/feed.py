"""A logger that is fed synthetic calls, with no job behind it."""

import time

from rankwise.logging import CommsLogger
from rankwise.logging._model.operations import CODES
from rankwise.logging._model.records import Call, Group, Timing
from rankwise.logging._model.runtime import Alone
from rankwise.logging._recording.recorder import Recorder


class Feed:
    def __init__(self, window):
        self.recorder = Recorder(window)
        self.recorder.groups.append(Group("0", (0, 1, 2, 3)))
        self.logger = CommsLogger._attached(self.recorder, Alone())

    def add(self, nbytes, latency_ns, name=None):
        op, start = CODES["all_reduce"], time.perf_counter_ns()
        code = op if name is None else self.recorder.name_code(name, op)
        call = Call(start, start, 0, nbytes, 0, -1, 0, 0, 0, 0, code, 0, op, 0)
        if latency_ns:
            call.finish(Timing.HOST, start + latency_ns)
        self.recorder.add(call)
        return call

    def rows(self):
        return self.logger.log_all(print_log=False, return_dict=True)["summary"]
