"""Merges the output of many writers into whole lines, while still showing progress bars and prompts."""

import dataclasses
from collections.abc import Callable, Hashable

SHOW_AFTER = 0.1  # seconds to wait for the rest of an unfinished line before showing it
HOLD_FOR = 2.0  # seconds that whole lines wait behind an unfinished one before they interrupt it
_MAX_BUFFER = 16 << 20


@dataclasses.dataclass(eq=False)
class _Line:
    """A writer's unfinished line."""

    prefix: bytes
    eager: bool
    text: bytearray = dataclasses.field(default_factory=bytearray)
    changed_at: float | None = None  # when its oldest text that is not yet shown arrived
    ended: bool = False  # its writer is gone

    @property
    def is_bar(self) -> bool:
        return b"\r" in self.text

    def decorate(self, data: bytes) -> bytes:
        """Insert the prefix after each line break or carriage return, except one at the very end."""
        return self.prefix.join(data.splitlines(keepends=True)) if self.prefix else data

    def render(self, data: bytes) -> bytes:
        return self.decorate(data) if data.startswith(b"\r") else self.prefix + self.decorate(data)


class LineMerger:
    """One output stream. At most one unfinished line is visible, and other writers' lines wait for it."""

    def __init__(self, emit: Callable[[bytes], None], is_terminal: bool) -> None:
        self._emit, self._is_terminal = emit, is_terminal
        self._lines: dict[Hashable, _Line] = {}
        self._open: _Line | None = None  # the unfinished line that is visible
        self._shown = 0  # how many of its bytes have been written
        self._held = bytearray()  # whole lines that wait for it
        self._held_at = 0.0

    def write(
        self, writer: Hashable, data: bytes, now: float, prefix: bytes = b"", eager: bool = False
    ) -> None:
        """Unfinished lines are shown if the writer is `eager`, or if they are bars or a debugger's prompt."""
        line = self._lines.setdefault(writer, _Line(prefix, eager))
        end = data.rfind(b"\n") + 1
        if not end and len(line.text) > _MAX_BUFFER:
            data, end = data + b"\n", len(data) + 1
        if end:
            whole, line.text, line.changed_at = bytes(line.text) + data[:end], bytearray(), None
            if self._open is line:
                self._continue(line, whole)
                self._open = None
            else:
                self._held_at = self._held_at if self._held else now
                self._held += line.render(whole)
        if end < len(data):
            line.text += data[end:]
            line.changed_at = now if line.changed_at is None else line.changed_at
        self._release(now)

    def tick(self, now: float) -> None:
        self._release(now)
        for line in self._lines.values():
            if line.changed_at is None or (waited := now - line.changed_at) < SHOW_AFTER:
                continue
            wanted = line.eager or line.is_bar or line.text.endswith((b"(Pdb) ", b"ipdb> "))
            if wanted and (not self._open or self._open is line or self._open.is_bar or waited >= HOLD_FOR):
                self._show(line)

    def close(self, end_line: bool) -> None:
        """Show what the writers left unfinished."""
        for line in self._lines.values():
            line.ended = True
            if line.text and line.changed_at is not None:
                self._show(line)
            self._release(0.0)
        self._lines.clear()
        if end_line or self._is_terminal:
            self._break()

    def _release(self, now: float) -> None:
        if not self._held:
            return
        if (line := self._open) is not None:
            redrawn = self._is_terminal and line.is_bar
            waited = now - self._held_at >= HOLD_FOR or len(self._held) > _MAX_BUFFER
            if not (redrawn or waited or line.ended):
                return
            self._break()
            if redrawn and line.changed_at is None:
                line.changed_at = now - SHOW_AFTER
        self._emit(bytes(self._held))
        self._held.clear()

    def _show(self, line: _Line) -> None:
        text = bytes(line.text)
        if self._open is line:
            self._continue(line, text)
        else:
            self._break()
            self._emit(bytes(self._held) + line.render(text))
            self._held.clear()
        del line.text[: max(0, text.rfind(b"\r", 0, len(text) - 1))]  # keep only a bar's latest frame
        self._open, self._shown, line.changed_at = line, len(line.text), None

    def _continue(self, line: _Line, text: bytes) -> None:
        """Write the rest of the visible line. The last byte shown decides whether a prefix comes first."""
        self._emit(line.decorate(text[self._shown - 1 :])[1:])

    def _break(self) -> None:
        """Interrupt the visible line. When its writer continues, the line is shown again from its start."""
        if (line := self._open) is not None:
            self._emit(b"\r\x1b[K" if self._is_terminal and line.is_bar and not line.ended else b"\n")
            self._open = None
