"""Rendezvous variables that importing Gaudi's package sets. Rank discovery must not trust them."""

import sys
from collections.abc import Mapping

DEFAULTS = {"MASTER_ADDR": "localhost", "MASTER_PORT": "12345", "WORLD_SIZE": "1"}


def may_be_planted(environ: Mapping[str, str], is_own: bool) -> bool:
    """Whether the package was imported, by an ancestor or, if the environment `is_own`, by this process."""
    return "HABANA_PROFILE" in environ or (is_own and "habana_frameworks.torch" in sys.modules)
