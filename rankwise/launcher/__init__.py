"""The implementation of `rankwise run`. The command is the only public interface.

The command's own process is the controller. It plans the job, and starts an agent on each host through a
launch tool such as ssh or srun. Each agent starts and watches its ranks, and reports back over a link.
"""

__all__: list[str] = []
