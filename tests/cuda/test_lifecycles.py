"""A program exits, tears down, forks and compiles in the same way with logging on and off."""

import contextlib

import pytest

from support.lifecycles import STATUSES, Server

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def server():
    with contextlib.closing(Server("cuda")) as server:
        yield server


# With a call that never ends, torch's NCCL backend itself holds the exit up until its timeout.
@pytest.mark.parametrize("program", [name for name in STATUSES if not name.startswith(("exits", "raises"))])
def test_on_nccl_logging_changes_nothing(server, tmp_path, program):
    server.compare(program, tmp_path)
