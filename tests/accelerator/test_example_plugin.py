import shutil
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "accelerator_plugin"


def test_the_example_plugin_installs_with_pip_and_passes_the_suite(alone, tmp_path):
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), str(tmp_path / "site")
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, source], check=True
    )

    def use():
        sys.path.append(site)
        import rankwise.comm as dist
        from rankwise.accelerator import get_accelerator
        from rankwise.testing import check_accelerator

        check_accelerator(get_accelerator())
        dist.init_distributed()
        return type(get_accelerator()).__name__, dist.get_backend()

    assert alone(use) == alone(use, DS_ACCELERATOR="Example") == ("ExampleAccelerator", "gloo")


def test_a_plugin_that_says_its_backend_lacks_avg_gets_the_right_average(fresh_ranks):
    def average(folder):
        sys.path.append(folder)
        import torch
        from example_accelerator import ExampleAccelerator

        import rankwise.comm as dist
        from rankwise.accelerator import set_accelerator
        from support.backend_jobs import check_briefly

        class Recording(ExampleAccelerator):
            def bind_device(self, local_rank, local_size):
                seen.append(local_rank)

        def all_reduce(tensor, op, *args):
            seen.append(op.name)
            return real(tensor, op, *args)

        seen, real, torch.distributed.all_reduce = [], torch.distributed.all_reduce, all_reduce
        set_accelerator(Recording())
        dist.init_distributed(verbose=False)
        dist.all_reduce(mean := torch.tensor([1.0 + 3 * dist.get_rank()]), dist.ReduceOp.AVG)
        calls, torch.distributed.all_reduce = list(seen), real
        check_briefly()  # the plugin must not claim more for gloo than it can do
        return calls, mean.item()

    assert fresh_ranks(2).run(average, str(EXAMPLE)) == [([0, "SUM"], 2.5), ([1, "SUM"], 2.5)]
