"""Many writers' bytes merged into whole lines, with room for a progress bar or a prompt."""

import dataclasses
from collections.abc import Callable, Hashable

SHOW_AFTER = 0.1  # how long an unfinished line waits for its end before it is shown
HOLD_FOR = 2.0  # how long whole lines wait behind an unfinished one before they break it
_MAX_BUFFER = 16 << 20


@dataclasses.dataclass(eq=False)
class _Line:
    """A writer's unfinished line."""

    prefix: bytes
    eager: bool
    text: bytearray = dataclasses.field(default_factory=bytearray)
    changed_at: float | None = None  # since when it has had text that is not shown
    ended: bool = False  # its writer is gone

    @property
    def is_bar(self) -> bool:
        return b"\r" in self.text

    def decorate(self, data: bytes) -> bytes:
        """`data` with the prefix after each line break and carriage return that more text follows."""
        if not self.prefix:
            return data
        return self.prefix.join(data.splitlines(keepends=True))

    def render(self, data: bytes) -> bytes:
        return self.decorate(data) if data.startswith(b"\r") else self.prefix + self.decorate(data)


class Screen:
    """One output stream. At most one unfinished line is on show, and other writers' lines wait behind it."""

    def __init__(self, emit: Callable[[bytes], None], is_terminal: bool) -> None:
        self._emit, self._is_terminal = emit, is_terminal
        self._lines: dict[Hashable, _Line] = {}
        self._open: _Line | None = None
        self._shown = 0
        self._held = bytearray()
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
                self._emit(line.decorate(whole[self._shown - 1 :])[1:])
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
            due = line.changed_at is not None and now - line.changed_at >= SHOW_AFTER
            if due and (line.eager or line.is_bar or line.text.endswith((b"(Pdb) ", b"ipdb> "))):
                free = self._open in (None, line) or (self._open is not None and self._open.is_bar)
                if free or now - (line.changed_at or 0) >= HOLD_FOR:
                    self._show(line)

    def end(self, writer: Hashable) -> None:
        """The writer is gone, so what it left unfinished is shown now."""
        if (line := self._lines.pop(writer, None)) is not None:
            line.ended = True
            if line.text and (line.changed_at is not None):
                self._show(line)
            self._release(0.0)

    def close(self, end_line: bool) -> None:
        for writer in list(self._lines):
            self.end(writer)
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
            self._emit(line.decorate(text[self._shown - 1 :])[1:])
        else:
            self._break()
            self._emit(bytes(self._held) + line.render(text))
            self._held.clear()
        del line.text[: max(0, text.rfind(b"\r", 0, len(text) - 1))]  # a bar's earlier frames are history
        self._open, self._shown, line.changed_at = line, len(line.text), None

    def _break(self) -> None:
        """Leave the unfinished line. When its writer goes on, the line is shown again from its start."""
        if (line := self._open) is not None:
            self._emit(b"\r\x1b[K" if self._is_terminal and line.is_bar and not line.ended else b"\n")
            self._open = None
