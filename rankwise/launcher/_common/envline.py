"""One line of the env file, in either of the two ways in which people write it.

DeepSpeed's way is `NAME=the rest of the line`. The shell's way shows in an `export`, or in a value that
begins with a quote. A line that could be meant either way, with different results, is refused.
"""

import re
from collections.abc import Iterator, Sequence, Set

from rankwise._common.errors import InputError

# A value is a sequence of parts: ("text", itself), ("variable", its name), ("home", `~` or `~user`), or
# ("shell", an expansion for sh, its file and line). A value may be a secret, so no error quotes any of it.
Part = Sequence[str]
Setting = tuple[str, Sequence[Part]]

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_EXPORT = r"(?:export|declare\s+-x)\s+"
_FIRST = re.compile(rf"({_EXPORT})?([A-Za-z_][A-Za-z0-9_.-]{{0,254}})(\s*)=(\s*)")
_LATER = re.compile(rf"(?:{_EXPORT})?({_NAME})=")
_BARE_EXPORT = re.compile(rf"export((?:\s+{_NAME})+)(?=\s*(?:[;&#]|$))")
_SEPARATOR = re.compile(r"\s*(?:;|&&)?\s*(?:#.*)?", re.DOTALL)
# In DeepSpeed's way: what would end the value in a shell. Names in lower case are common inside values.
_ANOTHER = rf"(?:export\s+{_NAME}|[A-Z_][A-Z0-9_]*)="
_AMBIGUOUS = re.compile(rf"\s(?:{_ANOTHER}|\\$)")
_AMBIGUOUS_SEMICOLON = re.compile(rf";\s*(?:{_ANOTHER}|#|$)")
_VARIABLE = re.compile(rf"\$(?:({_NAME})|\{{({_NAME})\}})")
_HOME = re.compile(r"~(?=[/:;\s]|$)|~[a-z_][a-z0-9_-]*(?=/)")
_COMMENT = re.compile(r"\s#")
_WORD_END = re.compile(r"[\s;]|&&")
_CLOSERS = {"$(": ")", "${": "}"}
# What a backslash protects in the shell's way, inside double quotes and outside any. Otherwise it is text.
_ESCAPED = {'"': '"\\$`', "": "\"'\\$` \t;#&|<>()~"}


def parse_line(line: str, where: str, known: Set[str]) -> Iterator[Setting]:
    """The line's settings. `known` has the names set so far, which a bare `export NAME` may repeat."""
    position, first = 0, ""
    while position < len(line) and line[position] != "#":
        if (bare := _BARE_EXPORT.match(line, position)) and known >= set(bare[1].split()):
            position = bare.end()
        elif not first:
            if not (head := _FIRST.match(line, position)):
                raise InputError("this line does not set a variable")
            exported, first, before, after = head.groups()
            start = head.end() - len(after)
            shell = bool(exported and not before and (not after or _LATER.match(line, head.end())))
            if not (shell or (after and line.startswith("#", head.end()))):
                start = head.end()
            if line.startswith(("'", '"', "$'", "{", "["), start):  # JSON keeps its quotes
                shell = line[start] not in "{["
            parts, position = _value(line, start, shell, where, f"the value of {first}")
            yield first, parts
        elif later := _LATER.match(line, position):
            parts, position = _value(line, later.end(), True, where, f"a value after that of {first}")
            yield later[1], parts
        else:
            raise InputError(
                f"what follows the value of {first} is not another setting. If it belongs to the value, put "
                "the whole value in quotes; a command cannot stand here, and a value stays on one line"
            )
        position = separator.end() if (separator := _SEPARATOR.match(line, position)) else position


def _value(line: str, start: int, shell: bool, where: str, what: str) -> tuple[list[Part], int]:
    """The value that begins at `start`, and the position just past it."""
    if line.startswith(("\u201c", "\u201d", "\u2018", "\u2019"), start):
        raise InputError(f"{what} begins with a typographic quote: use \" or '")
    parts: list[Part] = []
    plain: list[str] = []
    position, quote = start, ""
    is_json, is_list = line.startswith(("{", "["), start), False
    while position < len(line):
        character, pair = line[position], line[position : position + 2]
        part: Part | None = None
        end = position + 1
        if shell and character in (quote or "'\""):
            quote = "" if quote else character
        elif quote == "'":
            plain.append(character)
        elif not quote and (_WORD_END if shell else _COMMENT).match(pair):
            break
        elif not (shell or is_json) and (
            _AMBIGUOUS.match(line, position) or (not is_list and _AMBIGUOUS_SEMICOLON.match(line, position))
        ):
            raise InputError(
                f"{what} goes on where a shell would end it. Put the value in quotes to keep all of it, or "
                "give each setting a line of its own, with no semicolon or backslash at its end"
            )
        elif shell and not quote and (pair in ("$'", "\\") or (character == "(" and position == start)):
            raise InputError(
                f"{what} is an array, has $'...' or goes on in the next line, which only a shell reads"
            )
        elif pair == "\\$" or (shell and character == "\\" and pair[1:] and pair[1] in _ESCAPED[quote]):
            plain.append(pair[1])
            end += 1
        elif variable := _VARIABLE.match(line, position):
            part, end = ("variable", variable[1] or variable[2]), variable.end()
        elif pair in _CLOSERS:
            end = _closing(line, position, what)
            part = ("shell", line[position:end], where)
        elif character == "`" and (closer := line.find("`", end)) > 0:
            part, end = ("shell", line[position : closer + 1], where), closer + 1
        elif (
            not quote
            and (position == start or line[position - 1] == ":")
            and (home := _HOME.match(line, position))
        ):
            part, end = ("home", home[0]), home.end()
        else:
            is_list |= character in "=;"  # as in a connection string, whose semicolons are text
            plain.append(character)
        if part is not None:
            parts += [("text", "".join(plain)), part]
            plain = []
        position = end
    if quote:
        raise InputError(f"{what} lacks its closing {quote}")
    parts.append(("text", "".join(plain) if shell else "".join(plain).rstrip()))
    return [part for part in parts if part[1]], position


def _closing(value: str, start: int, what: str) -> int:
    """The position just past the bracket that closes the `$(` or `${` at `start`."""
    opener, closer = value[start + 1], _CLOSERS[value[start : start + 2]]
    depth, quote = 0, ""
    for position in range(start + 1, len(value)):
        character = value[position]
        if character in (quote or "'\""):
            quote = "" if quote else character
        elif not quote:
            depth += (character == opener) - (character == closer)
            if depth == 0:
                return position + 1
    raise InputError(f"{what} lacks the {closer} that closes its ${opener}")
