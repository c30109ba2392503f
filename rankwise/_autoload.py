"""The entry point that torch calls at the end of `import torch`, in every program of the environment."""

import os


def load() -> None:
    """Act on `RANKWISE_LOOPBACK` and `RANKWISE_LOG_DIR`. An exception here would break `import torch`."""
    if os.environ.get("RANKWISE_LOOPBACK"):
        from rankwise._common.loopback import confine_torchs_store

        confine_torchs_store()
    if not os.environ.get("RANKWISE_LOG_DIR", "").strip():
        return
    try:
        import rankwise.comm  # noqa: F401 (it reads the variable as it loads)
    except Exception as error:
        import logging

        logging.getLogger("rankwise").warning(
            "rankwise: RANKWISE_LOG_DIR is set, but logging could not start: %r", error
        )
