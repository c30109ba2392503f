import pytest

from support.analyzer import start_method


@pytest.fixture(autouse=True)
def _fork():
    """Workers start quickly and take lambdas, whatever this Python's default is."""
    with start_method("fork"):
        yield
