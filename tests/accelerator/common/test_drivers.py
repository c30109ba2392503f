import torch

from rankwise.accelerator._common.drivers import amd_gpus


def test_amds_gpus_are_those_that_this_process_may_open(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.delenv("ROCR_VISIBLE_DEVICES", raising=False)
    for node, (simds, minor) in enumerate([(0, 0), (304, 128), (304, 136), (304, 144)]):  # a CPU comes first
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "properties").write_text(f"simd_count {simds}\ndrm_render_minor {minor}\n")
    for minor in (0, 128, 144):
        (tmp_path / f"renderD{minor}").touch()
    assert amd_gpus(tmp_path, tmp_path) == 2
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "1")
    assert amd_gpus(tmp_path, tmp_path) == 1
