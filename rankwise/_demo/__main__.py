"""One rank of the demo: start, train behind a progress bar, and print the summary."""

import json
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

import rankwise.comm as dist
from rankwise._common.errors import RankwiseError
from rankwise._common.stdout import divert_native_output
from rankwise._demo.text import read_text
from rankwise._demo.train import train
from rankwise.accelerator import AcceleratorError

SLOW_SECONDS = 0.04
_REDRAW_SECONDS = 0.25  # drawing takes time on rank 0 alone, and must not make it the straggler


def with_progress(losses: Iterator[float], steps: int) -> Iterator[float]:
    """A bar on a terminal; a few lines anywhere else."""
    console = Console(stderr=True)
    columns = TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, auto_refresh=False, disable=not console.is_terminal) as progress:
        task, drawn, first = progress.add_task("", total=steps), 0.0, None
        for step, loss in enumerate(losses, 1):
            first = loss if first is None else first
            progress.update(task, completed=step, description=f"loss {loss:.2f}, from {first:.2f}")
            if not console.is_terminal and (step in (1, steps) or step % math.ceil(steps / 3) == 0):
                print(f"step {step:>{len(str(steps))}}/{steps}  loss {loss:.2f}", file=sys.stderr)
            elif time.monotonic() - drawn > _REDRAW_SECONDS:
                progress.refresh()
                drawn = time.monotonic()
            yield loss


def main(options: dict[str, str | int | None]) -> None:
    steps = int(options["steps"] or 0)
    divert_native_output()
    dist.init_distributed(str(options["backend"] or "torch"))
    dist.configure(enabled=True, log_dir=str(options["log_dir"]) if options["log_dir"] else None)
    text = read_text(Path(str(options["text"])) if options["text"] else None)
    delay = SLOW_SECONDS if dist.get_rank() == options["slow_rank"] else 0.0
    training = train(text, steps, str(options["strategy"]), delay)
    losses = list(with_progress(training, steps) if dist.get_rank() == 0 else training)
    summary = dist.log_summary(show_straggler=True, return_dict=True, print_log=not options["json"])

    if options["json"] and dist.get_rank() == 0:
        print(json.dumps({**summary, "losses": losses}, indent=2))
    dist.destroy_process_group()


if __name__ == "__main__":
    sys.argv[0] = "rankwise demo"  # the name under which its logs are reported
    try:
        main(json.loads(sys.argv[1]))
    except (RankwiseError, AcceleratorError) as error:
        sys.exit(f"rankwise demo: {error}")
