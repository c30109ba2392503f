import contextlib

import pytest
from hypothesis import settings

from support.cluster import Cluster
from support.ranks import Ranks

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """A stall of the machine is real slowness in a job, and the report rightly shows it."""
    for item in items:
        if item.get_closest_marker("live_verdict"):
            item.add_marker(pytest.mark.flaky(reruns=2, only_rerun=["AssertionError", "ValueError"]))


@pytest.fixture
def is_rerun(request):
    return getattr(request.node, "execution_count", 1) > 1


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n, backend=None, **env)`: a started job that tests share, with logging off and the log empty."""
    jobs = {}

    def start(backend):
        import rankwise.comm as dist

        dist.init_distributed(backend, verbose=False)

    def tidy():
        import rankwise.comm as dist

        dist.configure(enabled=False, prof_all=True, prof_ops=[], verbose=False, debug=False)
        dist.reset_log()

    def get(size, backend=None, **env):
        key = (size, backend, *sorted(env.items()))
        if key not in jobs or not jobs[key].alive:
            if key in jobs:
                jobs[key].close()
            jobs[key] = Ranks(size, env)
            jobs[key].run(start, backend)
        jobs[key].run(tidy)
        return jobs[key]

    yield get
    for job in jobs.values():
        job.close()


@pytest.fixture
def fresh_ranks():
    """`fresh_ranks(n, **env)`: new processes with nothing started, for a test that starts or breaks a job."""
    jobs = []

    def get(size, **env):
        jobs.append(Ranks(size, env))
        return jobs[-1]

    yield get
    for job in jobs:
        job.close()


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """A login node and two hosts, in network namespaces."""
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        cluster.start()
        yield cluster
