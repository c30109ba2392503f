"""Installed from a wheel, an sdist or a git URL, outside the checkout, the demo and the page still work."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support.backend_jobs import thorough

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def source_of(kind, folder):
    """A copy is built, so that nothing is left in the checkout."""
    shutil.copytree(ROOT / "rankwise", folder / "rankwise", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.cfg", "README.md"):
        shutil.copy(ROOT / name, folder)
    if kind == "git":
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], [*author, "commit", "--message=all"]):
            run("git", *command, cwd=folder)
        return f"git+{folder.as_uri()}"
    run(
        sys.executable,
        "-c",
        f"from setuptools import build_meta; build_meta.build_{kind}('dist')",
        cwd=folder,
    )
    [built] = (folder / "dist").iterdir()
    return built


@pytest.mark.parametrize(
    "kind", ["wheel", *(pytest.param(kind, marks=thorough) for kind in ("sdist", "git"))]
)
@pytest.mark.slow
def test_an_installed_copy_runs_the_demo_and_makes_the_page(kind, tmp_path):
    source, env = source_of(kind, tmp_path / "source"), tmp_path / "env"
    venv.create(env)
    # The dependencies are borrowed. A bare path is not searched for .pth files, so the checkout stays out.
    borrowed = [path for path in sys.path if path.endswith("-packages")]
    own = Path(sysconfig.get_path("purelib", vars={"base": env}))
    (own / "borrowed.pth").write_text("\n".join(borrowed))
    flags = ["--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"]
    run(env / "bin/python", "-m", "pip", "install", *flags, source, cwd=tmp_path)
    shutil.rmtree(tmp_path / "source")

    assert run(env / "bin/python", "-c", "import rankwise; print(rankwise.__file__)", cwd=env).startswith(
        str(own)
    )
    assert (own / "rankwise/py.typed").exists()
    assert "all_reduce" in run(
        env / "bin/rankwise", "demo", "--steps", "3", "--log-dir", "logs", cwd=tmp_path
    )
    run(env / "bin/rankwise", "report", "logs", "--html", "page.html", cwd=tmp_path)
    run(env / "bin/rankwise", "compare", "logs", "logs", "--html", "compared.html", cwd=tmp_path)
    for name in ("page.html", "compared.html"):
        assert all(part in (tmp_path / name).read_text() for part in ("plotly.js v", "function drawSteps"))
