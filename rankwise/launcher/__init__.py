"""Starting ranks: what stands behind `rankwise run`. The command is the only public interface.

The front process plans the job (`_plan`), starts one node process on each host (`_starters`, `_fleet`) and
directs them all (`_session`). A node process starts and watches its host's ranks (`_node`, `_supervisor`).
"""

__all__: list[str] = []
