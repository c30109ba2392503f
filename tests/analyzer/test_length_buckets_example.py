"""The example from end to end: the report finds the imbalance, and the sampler removes it."""

import json
import os
import runpy
import sys
import time
from pathlib import Path

import torch

from rankwise.cli import main

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "length_buckets.py")


def train(folder, *options):
    """A token costs sleep and not processor time, as on a device, so other load cannot hide the imbalance."""
    import rankwise.comm as dist

    def work(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            time.sleep(inputs[0].numel() * 30e-6)

    torch.nn.modules.module.register_module_forward_pre_hook(work)
    dist.configure(log_dir=folder)
    sys.argv = [EXAMPLE, "--steps", "50", "--width", "8", *options]
    runpy.run_path(EXAMPLE, run_name="__main__")


def test_the_sampler_removes_the_imbalance_that_the_report_finds(fresh_ranks, tmp_path, capsys):
    def answer(*command):
        assert main([*map(str, command), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    def imbalances(findings):
        return [finding for finding in findings if finding["cause"] == "imbalance"]

    before, after = tmp_path / "before", tmp_path / "after"
    fresh_ranks(2).run(train, before)
    fresh_ranks(2).run(train, after, "--buckets", "--out", str(tmp_path / "index"))

    found = imbalances(answer("report", before)["findings"])
    assert "LengthBucketSampler" in json.dumps(found)
    comparison = answer("compare", before, after)
    assert imbalances(comparison["findings"]["gone"])
    assert not imbalances(comparison["findings"]["new"])
    if os.environ.get("RANKWISE_THOROUGH"):  # the verdict depends on the machine's other load
        assert comparison["verdict"] == "faster"
