"""The demo's training text, as bytes, so that any language and any encoding will do."""

from pathlib import Path

from rankwise._common.errors import InputError

CONTEXT = 64
"""How many bytes the model sees at once."""
MAX_BYTES = 64 * 2**20


def read_text(path: Path | None) -> bytes:
    """The file's first `MAX_BYTES`; without a file, the language reference that ships with Python."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics[name] for name in sorted(topics)).encode()
    if path.exists() and not path.is_file():
        raise InputError(f"--text {path} is not a regular file, and every rank must be able to read it.")
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read --text {path}: {error.strerror}.") from None
    if len(text) <= CONTEXT:
        raise InputError(f"--text {path} holds {len(text)} bytes; the model needs at least {CONTEXT + 1}.")
    return text
