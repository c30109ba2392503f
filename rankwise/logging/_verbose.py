"""The line that `verbose` prints for each call."""

import sys

from rankwise import _words
from rankwise.logging._recorder import Recorder
from rankwise.logging._records import Call, Timing, pack
from rankwise.logging._totals import cells_of


def print_call(call: Call, recorder: Recorder) -> None:
    records = pack([call])
    record, cell = records[0], cells_of(records, recorder.groups)[0]
    time = f"{cell['latency'] / 1e6:.2f}" if cell["latency"] else Timing(record["timing"]).name.lower()
    # One write, so that lines from several threads do not mix.
    sys.stdout.write(
        f"comm op: {_words.printable(recorder.names[record['name']])} | time (ms): {time}"
        f" | msg size: {_words.size(int(record['bytes']))}"
        f" | algbw (Gbps): {cell['tput']:.2f} | busbw (Gbps): {cell['busbw']:.2f}\n"
    )
