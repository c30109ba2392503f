"""Takes what may be a password or a token out of source lines and exceptions, since people send logs on."""

import contextlib
import functools
import io
import linecache
import os
import re
import tokenize
from collections.abc import Iterable, Iterator

from rankwise._common import words

MASK = "..."
_SECRET_NAME = r"(?:token|secret|passw(?:or)?d|credentials?|authorization|(?:api|access|private)[-_]?key)"
_SECRETS = re.compile(
    r"(?P<url>://[^\s?]+\?)[^\s'\"]+"
    rf"|(?P<name>(?:{_SECRET_NAME}['\"]?\s*[=:]|--[\w-]*{_SECRET_NAME}['\",]*\s|bearer\s)\s*)"
    r"(?:b?'[^']*'?|b?\"[^\"]*\"?|(?:(?:bearer|basic|token)\s+)?\S+)"
    r"|[a-z0-9]{32,}|(?=[a-z]*\d)[a-z0-9]{20,}",
    re.IGNORECASE,
)
_LEAST_SECRET = 8  # characters
_MAX_ERROR = 300
_MAX_OUT_OF_MEMORY = 2000  # its figures come late, after a sentence for each process on the device


def source_line(filename: str, number: int) -> str:
    """With `"..."` for each string and without its comment. Empty if the file is not valid Python so far."""
    lines = _scanned("".join(linecache.getlines(filename)))[0]
    return lines[number - 1].strip() if 0 < number <= len(lines) else ""


@functools.lru_cache(64)
def _scanned(source: str) -> tuple[list[str], set[str]]:
    """A file's masked lines, and its strings. One line alone does not show whether it is inside a string."""
    lines, strings, sure = source.split("\n"), set[str](), 0
    spans: list[tuple[tuple[int, int], tuple[int, int], str]] = []
    opened = []  # from Python 3.12, an f-string is several tokens, and may hold other strings
    for token in _tokens(source):
        kind = tokenize.tok_name[token.type]
        if kind in ("STRING", "FSTRING_MIDDLE"):
            strings.add(re.sub(r"^\w{0,2}['\"]+|['\"]+$", "", token.string))
        if kind.endswith("STRING_START"):
            opened.append(token.start)
        start = opened.pop() if kind.endswith("STRING_END") else token.start
        if opened:
            continue
        if kind in ("STRING", "COMMENT") or kind.endswith("STRING_END"):
            spans.append((start, token.end, "" if kind == "COMMENT" else f'"{MASK}"'))
        elif kind in ("NEWLINE", "NL"):
            sure = token.end[0]
    for (first, begin), (last, end), mask in reversed(spans):
        for row in range(first, last + 1):
            line = lines[row - 1]
            lines[row - 1] = line[: begin if row == first else 0] + mask + (line[end:] if row == last else "")
    return lines[:sure], strings


def _tokens(source: str) -> Iterator[tokenize.TokenInfo]:
    """Up to the first error: the file may have been edited since the program read it."""
    with contextlib.suppress(tokenize.TokenError, SyntaxError, ValueError):
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            if token.type == tokenize.ERRORTOKEN:
                return
            yield token


def lone_line(line: str) -> str:
    """For a line whose file is not at hand. Empty if it may begin or end inside a string."""
    line = line.partition("#")[0].rstrip()
    masked = re.sub(r"['\"].*['\"]", f'"{MASK}"', line)
    is_open = line.count('"') % 2 or line.count("'") % 2 or re.search(r"\"{3}|'{3}", line)
    return "" if is_open or re.search("[{}]", masked) else masked


def error_text(text: str, filenames: Iterable[str] = ()) -> str:
    """`Type: message`, without what looks like a credential or quotes a string of these source files.

    The rest stays, since it is what explains a failure.
    """
    kind, colon, message = text.partition(": ")
    known = {value for name, value in os.environ.items() if re.search(f"{_SECRET_NAME}$|_KEY$", name, re.I)}
    for filename in set(filenames):
        for string in _scanned("".join(linecache.getlines(filename)))[1]:
            is_word = re.fullmatch("[a-z_]+", string) and repr(string) not in message
            if not (is_word or " " in string):
                known.add(string)
    for secret in sorted((own for own in known if len(own) >= _LEAST_SECRET), key=len, reverse=True):
        message = message.replace(secret, MASK)
    message = re.sub(r"(?<=://)[^\s/]+(?=@)", MASK, message[: 10 * _MAX_ERROR])  # a URL's user and password
    message = _SECRETS.sub(lambda own: (own["url"] or own["name"] or "") + MASK, message)
    length = _MAX_OUT_OF_MEMORY if " out of memory. Tried to allocate " in message else _MAX_ERROR
    return words.shortened(kind + colon + message, length).encode(errors="backslashreplace").decode()
