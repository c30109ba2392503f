"""Whatever a rank's stretches, calls and clocks are, each moment ends up in exactly one account."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.logging._model.profile import ACCOUNTS, WORKING, columns_of
from rankwise.logging._model.records import RECORD
from rankwise.logging._recording.history import History
from rankwise.logging._recording.step_builder import Boundary, Clocks, Sample, StepBuilder

MS = 10**6
STRETCH = st.tuples(
    st.sampled_from([*WORKING, "checkpoint", "start_up"]),
    st.integers(1, 100),
    st.lists(st.integers(0, 120), min_size=5, max_size=5),  # compiling, collecting, no core, running, a call
    st.sampled_from(["model", "other", "checkpoint", "gc"]),
    st.booleans(),  # a step ends
    st.booleans(),  # the rows are built
)


@given(st.lists(STRETCH, min_size=1, max_size=30), st.booleans())
def test_the_accounts_add_up_to_the_wall_time(stretches, on_device):
    builder, history, now, step, clocks = StepBuilder(), History(), MS, 0, np.zeros(4, int)
    builder.boundaries.append(Boundary(now, now, "other", Clocks(), 0))

    def build(final):
        rows, lines = builder.build(np.zeros(0, RECORD), on_device=on_device, final=final)
        if len(rows):
            history.add(rows, lines)

    for account, ms, (*spent, call_ms), kind, ends_step, builds in stretches:
        call = np.zeros(1, RECORD)
        call["start"], call["end"] = now, now + call_ms * MS
        builder.finished_calls.append(call)
        builder.samples.append(Sample(now + 1, ms * MS, "train.py:1 in f", "", kind, True))
        now, clocks = now + ms * MS, clocks + np.array(spent) * MS
        totals = Clocks(
            **dict(zip(("compile", "gc", "without_core", "running"), clocks.tolist(), strict=True))
        )
        builder.boundaries.append(Boundary(now, now, account, totals, step, ends_step))
        step += ends_step
        if builds:
            build(final=False)
    build(final=True)
    columns = columns_of(history.profile().history)
    assert sum(columns[name].sum() for name in ACCOUNTS) == pytest.approx(now - MS, rel=1e-5)
    assert (min(columns[name].min() for name in ACCOUNTS) >= 0, columns["steps"].sum()) == (True, step)
