"""Merging several writers' bytes into whole lines."""

import collections
import re

from hypothesis import given
from hypothesis import strategies as st

from rankwise.launcher._controller.line_merger import HOLD_FOR, LineMerger


class Display:
    def __init__(self, is_terminal=False):
        self.text = bytearray()
        self.merger = LineMerger(self.text.extend, is_terminal)


def test_whole_lines_wait_behind_an_unfinished_one_but_not_for_ever():
    display = Display()
    display.merger.write(0, b"loading", 0, b"[0] ", eager=True)
    display.merger.tick(0.2)
    display.merger.write(1, b"hello\n", 0.3, b"[1] ")
    assert display.text == b"[0] loading"
    display.merger.tick(0.3 + HOLD_FOR + 0.01)
    display.merger.write(0, b" done\nnext\n", 5)
    assert display.text == b"[0] loading\n[1] hello\n[0] loading done\n[0] next\n"


def test_on_a_terminal_a_bar_makes_way_for_a_line_and_is_drawn_again():
    display = Display(is_terminal=True)
    display.merger.write(1, b"\r10%\r20%", 0, b"[1] ")
    display.merger.tick(0.2)
    display.merger.write(0, b"hello\n", 0.3, b"[0] ")
    display.merger.tick(0.5)
    assert display.text == b"\r[1] 10%\r[1] 20%\r\x1b[K[0] hello\n\r[1] 20%"


def test_final_lines_without_a_line_break_are_neither_lost_nor_joined():
    display = Display()
    display.merger.write(1, b"one", 0)
    display.merger.write(2, b"two", 0)
    display.merger.close(end_line=False)
    assert display.text == b"one\ntwo"


@given(st.lists(st.tuples(st.integers(0, 2), st.text("ab\n", max_size=6), st.sampled_from([0, 0.2, 3]))))
def test_every_line_is_shown_whole_and_in_order_however_writes_are_cut_and_timed(writes):
    display, now, written = Display(), 0, collections.defaultdict(str)
    for writer, text, pause in [*writes, *((writer, "\n", 0) for writer in range(3))]:
        written[writer] += (text := text.replace("\n", "$\n"))
        display.merger.write(writer, text.encode(), now, b"%d:" % writer, eager=writer == 0)
        display.merger.tick(now := now + pause)
    display.merger.close(end_line=False)
    lines = display.text.decode().splitlines()
    assert all(re.fullmatch(r"0:[ab]+|\d:[ab]*\$", line) for line in lines)
    for writer, text in written.items():
        assert [line[2:] for line in lines if line[0] == str(writer) and line[-1] == "$"] == text.splitlines()
