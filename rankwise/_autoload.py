"""The entry point that torch calls at the end of `import torch`, in every program of the environment."""

import os


def load() -> None:
    """Act on `RANKWISE_LOOPBACK` and `RANKWISE_LOG_DIR`. An exception here would break `import torch`."""
    if os.environ.get("RANKWISE_LOOPBACK"):
        from rankwise._common.loopback import confine_torchs_store

        confine_torchs_store()
    if not os.environ.get("RANKWISE_LOG_DIR", "").strip():
        if os.environ.get("RANKWISE_PROFILE_STEPS", "").strip():
            _warn(
                "RANKWISE_PROFILE_STEPS needs a log folder: set RANKWISE_LOG_DIR, or configure(log_dir=...)."
            )
        return
    try:
        import rankwise.comm  # noqa: F401 (it reads the variable as it loads)
    except Exception as error:
        _warn(f"RANKWISE_LOG_DIR is set, but logging could not start: {error!r}")


def _warn(text: str) -> None:
    import logging

    logging.getLogger("rankwise").warning("rankwise: %s", text)
