"""Starting ranks: what stands behind `rankwise run`. The command is the only public interface.

The front process plans the job (`_plan`), starts node processes on the hosts (`_starters`, `_fleet`) and
directs them all (`_session`). A node process starts and watches ranks (`_node`, `_supervisor`).
"""

__all__: list[str] = []
