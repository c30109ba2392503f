"""The one error of this package."""


class AcceleratorError(RuntimeError):
    """An accelerator is unknown or absent, or cannot do what was asked. The message names the fix."""


def summarize(error: BaseException) -> str:
    """Another package's exception as one line, to be quoted as a reason."""
    text = " ".join(str(error).split()).rstrip(".")
    return text if isinstance(error, AcceleratorError) else f"{type(error).__name__}: {text}"
