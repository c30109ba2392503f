import pytest

from support import backends


@pytest.fixture(params=backends.BACKENDS)
def backend(request):
    backends.need(request.param)
    return request.param


@pytest.fixture(scope="session")
def job():
    """`job(backend, size)`: a started job that tests share."""
    jobs = {}

    def get(backend, size):
        if (backend, size) not in jobs or not jobs[backend, size].alive:
            jobs[backend, size] = backends.unstarted(backend, size)
            jobs[backend, size].run(backends.start, backend)
        return jobs[backend, size]

    yield get
    for started in jobs.values():
        started.close()


@pytest.fixture
def expendable(job):
    """`expendable(backend, size)`: a started job in which a test may wreck a group of its own.

    A stuck oneCCL call jams its whole process, so only mpi, whose jobs are slow to start, shares one.
    """
    jobs = []

    def get(backend, size):
        if backend == "mpi":
            return job(backend, size)
        jobs.append(backends.unstarted(backend, size))
        jobs[-1].run(backends.start, backend)
        return jobs[-1]

    yield get
    for started in jobs:
        started.close()
