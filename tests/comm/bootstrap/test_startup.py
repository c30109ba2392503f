import contextlib
import io
from unittest import mock

import pytest
import torch

import rankwise.comm as dist
from rankwise._common.errors import SetupError


def test_start_up_takes_the_config_whether_it_starts_the_job_or_adopts_it(fresh_ranks, tmp_path):
    def exercise():
        rows = []
        for config in (tmp_path / "ds.json", {"comms_logger": {"enabled": True}}):
            dist.init_distributed(config=config)
            dist.all_reduce(torch.ones(1))
            dist.broadcast(torch.ones(1), 0)
            rows.append(dist.get_logged_comm_ops())
        return rows

    (tmp_path / "ds.json").write_text(
        '{"comms_logger": {"enabled": true, "prof_all": false, "prof_ops": ["allreduce"],}} // ZeRO'
    )
    assert fresh_ranks(1).run(exercise) == [[["all_reduce"], ["all_reduce", "broadcast"]]]


def test_the_start_up_line_says_why_gpus_were_passed_over(fresh_ranks):
    def exercise():
        with (
            mock.patch("torch.version.cuda", "13.0"),
            mock.patch("torch.backends.cuda.is_built", return_value=True),
            contextlib.redirect_stderr(io.StringIO()) as errors,
        ):
            dist.init_distributed()
        return errors.getvalue()

    (line,) = fresh_ranks(1, CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="").run(exercise)
    assert line.startswith("rankwise: 1 rank on cpu over gloo (not using cuda: ")
    assert "CUDA_VISIBLE_DEVICES=''" in line


@pytest.mark.parametrize(
    ("backend", "reason"),
    [("xccl", "torch was built without it"), ("cpu:gloo,xpu:xccl", "built without"), ("hccl", "no vendor's")],
)
def test_an_absent_backend_is_one_sentence(fresh_ranks, backend, reason):
    def exercise():
        with pytest.raises(SetupError, match=f"backend cannot start: .*{reason}"):
            dist.init_distributed(backend)

    fresh_ranks(1, DS_ACCELERATOR="cpu").run(exercise)
