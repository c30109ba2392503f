"""A program exits, tears down, forks and compiles in the same way with logging on and off."""

import contextlib

import pytest
import torch

from support.lifecycles import STATUSES, Server


@pytest.fixture(scope="module")
def server():
    with contextlib.closing(Server("cpu")) as server:
        yield server


@pytest.mark.parametrize("program", STATUSES)
@pytest.mark.slow
def test_on_gloo_logging_changes_nothing(server, tmp_path, program):
    if torch.__version__ < (2, 13) and program.endswith(("never_ends", "symbolic_sizes")):
        pytest.skip("on torch 2.8 this program hangs or fails without logging too")
    server.compare(program, tmp_path)
