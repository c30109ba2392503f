"""The line that `verbose` prints for each call."""

import sys

from rankwise._common import words
from rankwise.logging._model.records import Call, Timing, pack
from rankwise.logging._model.totals import bins_of
from rankwise.logging._recording.recorder import Recorder


def print_call(call: Call, recorder: Recorder) -> None:
    records = pack([call])
    record, figures = records[0], bins_of(records, recorder.groups)[0]
    time = f"{figures['latency'] / 1e6:.2f}" if figures["latency"] else Timing(record["timing"]).name.lower()
    time += " (estimated)" * (call.timing == Timing.ESTIMATED)
    # One write, so that lines from several threads do not mix.
    sys.stdout.write(
        f"comm op: {words.printable(recorder.names[record['name']])} | time (ms): {time}"
        f" | msg size: {words.size(int(record['bytes']))}"
        f" | algbw (Gbps): {figures['tput']:.2f} | busbw (Gbps): {figures['busbw']:.2f}\n"
    )
