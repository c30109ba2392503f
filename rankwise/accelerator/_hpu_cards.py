"""Which Gaudi card a process takes. The bridge reads that from the environment when it is first used."""

import contextlib
import os
from collections.abc import Iterator

from rankwise.accelerator._errors import AcceleratorError
from rankwise.accelerator._visible import entries

CARD = "HLS_MODULE_ID"
VISIBLE = "HABANA_VISIBLE_MODULES"
_INVENTED = {"MASTER_ADDR": "localhost", "MASTER_PORT": "12345", "WORLD_SIZE": "1"}


def inherited() -> list[str]:
    """The module ids that this job was given; none if it may use every card."""
    modules = entries(os.environ.get(VISIBLE, ""))
    if not all(module.isdecimal() for module in modules):
        raise AcceleratorError(
            f"{VISIBLE}={os.environ[VISIBLE]!r} is not a list of module ids such as 1,4,5,2"
        )
    return modules


def chosen() -> str:
    """The module id that is set for this process, if one is."""
    return os.environ.get(CARD, "").strip()


@contextlib.contextmanager
def harmless_import() -> Iterator[None]:
    """Around the import of Gaudi's package, which acts on the launcher's variables and adds to them.

    It invents a master and a world size, which would pass for the user's. It also fails unless the local
    rank is a place in the list of modules, so it is shown a card, and the real choice is left to binding.
    """
    absent = [name for name in _INVENTED if name not in os.environ]
    local_rank = os.environ.get("LOCAL_RANK") or os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK", "")
    listed = os.environ.get(VISIBLE, "").split(",")
    stand_in = VISIBLE in os.environ and local_rank.isdecimal() and int(local_rank) >= len(listed)
    if stand_in := stand_in and CARD not in os.environ:
        os.environ[CARD] = listed[0]
    try:
        yield
    finally:
        if stand_in and len(listed) > 1:
            del os.environ[CARD]
        for name in absent:
            if os.environ.get(name) == _INVENTED[name] and (name != "WORLD_SIZE" or "RANK" not in os.environ):
                del os.environ[name]
