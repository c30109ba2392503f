"""These tests run on real GPUs or over the fake driver, through `make test-cuda`."""

import itertools

import pytest

from support import cuda_jobs


def _run_job(function, args, options):
    import rankwise.comm  # noqa: F401 (torch would load it, but the ranks are forked with torch loaded)

    cuda_jobs.start(**options)
    result = function(*args)
    cuda_jobs.stop()
    return result


@pytest.fixture
def job(fresh_ranks, tmp_path):
    """`job(function, *args)` runs a program on new ranks, and gives their results and its log folder.

    With `wait=False` it gives the running ranks in place of the results. Other keywords are variables.
    """
    numbers = itertools.count()

    def run(function, *args, size=2, logged=True, wait=True, timeout=120, eager=False, **env):
        logs = tmp_path / f"logs-{next(numbers)}"
        ranks = fresh_ranks(size, RANKWISE_LOG_DIR=logs if logged else "", **env)
        request = _run_job, function, args, {"timeout": timeout, "eager": eager}
        return (ranks.run(*request) if wait else ranks.send(*request) or ranks), logs

    return run
