import os

import pytest

_LAUNCHERS_OWN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@pytest.fixture
def alone(fresh_ranks):
    """`alone(function, *args, **env)`: its result in a new process that no launcher started."""

    def run(function, *args, **env):
        names = _LAUNCHERS_OWN

        def prepare():
            for name in (*names, "DS_ACCELERATOR"):
                os.environ.pop(name, None)
            os.environ.update({name: str(value) for name, value in env.items()})

        process = fresh_ranks(1)
        process.run(prepare)
        return process.run(function, *args)[0]

    return run
