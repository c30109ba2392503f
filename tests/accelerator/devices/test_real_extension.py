"""The real intel-extension-for-pytorch, which `make test-matrix` installs beside torch 2.8."""

import importlib.util
import sys

import pytest
import torch

import rankwise.comm as dist
from rankwise._demo.text import read_text
from rankwise._demo.train import train
from rankwise.accelerator._selection import accelerator_for

EXTENSION = "intel_extension_for_pytorch"


@pytest.mark.skipif(importlib.util.find_spec(EXTENSION) is None, reason="The ipex extra is not installed")
def test_it_is_imported_only_for_an_xpu_and_logging_works_beside_it(fresh_ranks):
    def run():
        dist.init_distributed()
        needlessly = EXTENSION in sys.modules
        accelerator_for("xpu")._prepare()  # what the first use of a card does
        dist.configure(enabled=True)
        losses = list(train(read_text(None), 3, "ddp"))
        counted = dist.comms_logger.get_operation_summary("loss")[4]["count"]
        return needlessly, EXTENSION in sys.modules, counted, losses[-1] < losses[0]

    assert (
        fresh_ranks(2).run(run, timeout=200) == [(False, torch.__version__.startswith("2.8."), 3, True)] * 2
    )
