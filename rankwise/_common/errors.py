"""Errors that a user can mend. The command line prints them as one message, without a traceback."""


class RankwiseError(Exception):
    """The base of every error whose message names a cause and a fix."""


class InputError(RankwiseError, ValueError):
    """An argument, a variable or a file holds something that cannot be used."""


class SetupError(RankwiseError, RuntimeError):
    """Something that the request needs is absent, or has not been started."""
