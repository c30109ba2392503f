"""Reading a small text file that a person wrote, in whichever way their editor saved it."""

import codecs
import re

from rankwise._errors import InputError

_MAX_BYTES = 16 << 20


def read_lines(path: str, what: str) -> list[str]:
    """The file's lines. `what` names its kind in errors. A pipe will do, as from `<(command)`."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"The {what} {path} cannot be read: {error.strerror}.") from None
    if len(data) > _MAX_BYTES:
        raise InputError(f"The {what} {path} is larger than the limit of {_MAX_BYTES >> 20} MB.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    else:
        text = data.decode("utf-8", "surrogateescape")  # other encodings' bytes pass through unchanged
    if "\0" in text:
        raise InputError(f"The {what} {path} is not plain text: save it as UTF-8.")
    # Joining files leaves byte order marks in the middle, and Ctrl-Z is how DOS tools end a file.
    return [line.lstrip("\ufeff") for line in re.split(r"\r*\n|\r", text.removesuffix("\x1a"))]
