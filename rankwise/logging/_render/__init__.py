"""Shows a `Summary`: in a terminal, as a page, as a trace and as scalars."""
