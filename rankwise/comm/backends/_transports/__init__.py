"""One `Transport` for each backend. A new backend goes here."""
