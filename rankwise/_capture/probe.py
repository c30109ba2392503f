"""What a probe is: one source of facts about the program, which the session starts, polls and stops."""

import math


class Probe:
    """A probe knows no other probe. If a method raises, the user gets one warning and training goes on."""

    loss: str
    """What the user goes without if it fails, for that warning."""

    def start(self) -> None:
        """Logging has been switched on. This may be inside `import torch`, in a process that never trains."""

    def poll(self) -> float:
        """On the background thread, once the job has begun. Returns the seconds until the next poll."""
        return math.inf

    def stop(self) -> None:
        """Logging has been switched off, or the process is exiting."""

    def after_fork(self) -> None:
        """In a child, which has none of its parent's threads and must not touch its device."""
