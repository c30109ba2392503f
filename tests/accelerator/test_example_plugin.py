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
    assert len((EXAMPLE / "example_accelerator.py").read_text().splitlines()) < 15
