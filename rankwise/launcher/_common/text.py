"""Reading a small text file that a person wrote, whichever editor saved it."""

import os
import re

from rankwise._common.errors import InputError


def read_lines(path: str, what: str, megabytes: int) -> list[str]:
    """The file's lines. `what` names its kind in errors. It may be a pipe, as from `<(command)`."""
    import webencodings  # imported late, since most jobs have neither a hostfile nor an env file

    try:
        with open(path, "rb") as file:
            data = file.read((megabytes << 20) + 1)
        if len(data) > megabytes << 20:
            raise InputError(f"The {what} {path} is larger than the limit of {megabytes} MB.")
        text, _ = webencodings.decode(data, "utf-8", errors="surrogateescape")
    except OSError as error:
        raise InputError(f"The {what} {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise InputError(f"The {what} {path} is damaged ({error.reason}): save it again.") from None
    if "\0" in text:
        raise InputError(f"The {what} {path} is not plain text: save it as UTF-8.")
    # Concatenating files leaves byte order marks at the start of lines, and DOS tools end a file with Ctrl-Z.
    text = re.sub(r"(?<![^\r\n])\ufeff", "", text).removesuffix("\x1a")
    # As with os.environ and sys.argv, the bytes must reach the ranks unchanged in any locale.
    return re.split(r"\r{0,2}\n|\r", os.fsdecode(text.encode("utf-8", "surrogateescape")))
