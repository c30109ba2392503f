"""Reading a small text file that a person wrote, in whichever way their editor saved it."""

import codecs
import os
import re

from rankwise._errors import InputError


def read_lines(path: str, what: str, megabytes: int) -> list[str]:
    """The file's lines. `what` names its kind in errors. A pipe will do, as from `<(command)`."""
    try:
        with open(path, "rb") as file:
            data = file.read((megabytes << 20) + 1)
    except OSError as error:
        raise InputError(f"The {what} {path} cannot be read: {error.strerror}.") from None
    if len(data) > megabytes << 20:
        raise InputError(f"The {what} {path} is larger than the limit of {megabytes} MB.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    else:
        text = data.decode("utf-8", "surrogateescape")  # other encodings' bytes pass through unchanged
    if "\0" in text:
        raise InputError(f"The {what} {path} is not plain text: save it as UTF-8.")
    # Joining files leaves byte order marks in the middle, and Ctrl-Z is how DOS tools end a file.
    text = re.sub(r"(?<![^\r\n])\ufeff", "", text).removesuffix("\x1a")
    # Whatever the locale, the text must be fit for a command line and a variable.
    return re.split(r"\r{0,2}\n|\r", os.fsdecode(text.encode("utf-8", "surrogateescape")))
