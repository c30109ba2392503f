import pytest

from support import backend_jobs


# mpiexec starts new interpreters, while the ranks of the other backends are forked.
@pytest.fixture(
    params=[
        pytest.param(name, marks=pytest.mark.slow if name == "mpi" else ()) for name in backend_jobs.BACKENDS
    ]
)
def backend(request):
    backend_jobs.need(request.param)
    return request.param


@pytest.fixture(scope="session")
def job():
    """`job(backend, size)`: a started job that tests share."""
    jobs = {}

    def get(backend, size):
        if (backend, size) not in jobs or not jobs[backend, size].alive:
            jobs[backend, size] = backend_jobs.unstarted(backend, size)
            jobs[backend, size].run(backend_jobs.start, backend)
        return jobs[backend, size]

    yield get
    for started in jobs.values():
        started.close()


@pytest.fixture
def expendable(job):
    """`expendable(backend, size)`: a started job in which a test may wreck a group of its own.

    A stuck oneCCL call blocks its whole process, so only mpi, whose jobs are slow to start, shares one.
    """
    jobs = []

    def get(backend, size):
        if backend == "mpi":
            return job(backend, size)
        jobs.append(backend_jobs.unstarted(backend, size))
        jobs[-1].run(backend_jobs.start, backend)
        return jobs[-1]

    yield get
    for started in jobs:
        started.close()
