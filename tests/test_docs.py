"""Every Python sample in the manual runs on two ranks, and every link between its pages leads somewhere."""

import contextlib
import multiprocessing
import os
import re
import runpy
import sys
import types
from pathlib import Path

import pytest
import torch

from support.backend_jobs import unstarted

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )
]


class Loss(torch.nn.Linear):
    def forward(self, batch):
        return super().forward(batch).float().square().mean()


@pytest.mark.parametrize("code", SAMPLES)
def test_the_sample_runs(tmp_path, code):
    def run():
        multiprocessing.set_start_method("fork", force=True)
        sys.modules["torch_npu"] = types.ModuleType("torch_npu")  # the vendor in the sample of a plugin
        os.chdir(tmp_path)
        model = Loss(4, 1)  # what a sample may take for granted
        given = {"model": model, "loader": list(torch.ones(3, 2, 4)), "torch": torch}
        runpy.run_path("sample.py", given | {"optimizer": torch.optim.SGD(model.parameters())}, "__main__")
        return True

    (tmp_path / "sample.py").write_text(code)
    with contextlib.closing(unstarted("mpi" if '"mpi"' in code else "gloo", 2)) as job:
        assert job.run(run) == [True, True]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
