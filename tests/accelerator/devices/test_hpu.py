"""Gaudi's own ways, against the fake of its package."""

import importlib
import os
from unittest import mock

import pytest
import torch

import rankwise.comm as dist
from rankwise.accelerator import AcceleratorError, _selection, get_accelerator
from support import gaudi, vendors
from support.cuda import report

pytestmark = vendors.needs_sim


def card_taken(local_rank, local_size, count=8):
    card = gaudi.install(count)
    accelerator = get_accelerator()
    assert (accelerator.current_device_name(), accelerator.device_name(3)) == ("hpu", "hpu")
    try:
        accelerator.bind_device(local_rank, local_size)
    except AcceleratorError as error:
        return str(error)
    if "HABANA_VISIBLE_MODULES" in os.environ:
        accelerator.set_device(accelerator.current_device())  # must not move it
    assert not card.started
    accelerator.synchronize()
    return card.module_id


def torchrun(local_rank, size=4):
    return {"RANK": local_rank, "LOCAL_RANK": local_rank, "WORLD_SIZE": size}


@pytest.mark.parametrize(
    ("local_rank", "local_size", "env", "module_id"),
    [
        (2, 4, {"HABANA_VISIBLE_MODULES": "1,4,5,2"}, "5"),  # as under Slurm: the import sees no local rank
        (3, 4, {"HABANA_VISIBLE_MODULES": "1,4,5,2", **torchrun(3)}, "2"),
        (3, 4, {"HABANA_VISIBLE_MODULES": "6", **torchrun(3)}, "6"),
        (0, 1, {"HABANA_VISIBLE_MODULES": "4,5"}, "4"),
        (2, 4, {}, "2"),
        (2, 4, {"HLS_MODULE_ID": "7"}, "7"),
        (1, 2, {"HLS_MODULE_ID": "1", "HABANA_VISIBLE_MODULES": "1,4"}, "1"),
        (0, 1, {}, "any"),
    ],
)
def test_the_card_is_chosen_before_first_use_and_within_the_inherited_ids(
    alone, local_rank, local_size, env, module_id
):
    assert alone(card_taken, local_rank, local_size, **env) == module_id


@pytest.mark.parametrize(
    ("env", "count", "words"),
    [
        (
            {"HABANA_VISIBLE_MODULES": "1,4", **torchrun(3)},
            8,
            "only 2 hpu devices (HABANA_VISIBLE_MODULES=1,4)",
        ),
        (torchrun(3), 2, "only 2 hpu devices"),
        ({"HABANA_VISIBLE_MODULES": "1,4,5,2", "HLS_MODULE_ID": "0"}, 8, "HLS_MODULE_ID=0 is not among"),
    ],
)
def test_a_card_that_the_job_was_not_given_is_refused(alone, env, count, words):
    assert words in alone(card_taken, 3, 4, count, **env)


def test_a_process_cannot_change_its_card(alone):
    def check():
        gaudi.install()
        accelerator = get_accelerator()
        accelerator.set_device(1)
        accelerator.synchronize(1)
        with pytest.raises(AcceleratorError, match="already holds a Gaudi card"):
            accelerator.set_device(2)
        with pytest.raises(AcceleratorError, match="one Gaudi card"):
            accelerator.memory_allocated(2)

    alone(check)


def test_what_the_import_invents_does_not_pass_for_the_launchers(alone):
    def discovered():
        gaudi.install()
        assert get_accelerator().name == "hpu"
        planted = {"MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE"} & set(os.environ)
        return planted, dist.get_world_rank_from_launcher(), dist.get_world_size_from_launcher()

    hydra = {"PMI_RANK": 5, "PMI_SIZE": 8, "MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 4}
    assert alone(discovered, **hydra) == (set(), 5, 8)
    assert alone(discovered, MASTER_ADDR="localhost", MASTER_PORT=12345)[0] == {"MASTER_ADDR", "MASTER_PORT"}


def test_a_failed_import_is_kept_as_the_reason_and_stops_no_other(alone):
    def reasons():
        gaudi.install(failure=AssertionError("built for torch 2.5"))
        return {finding.name: finding.why_not for finding in _selection.SELECTOR.survey()}

    found = alone(reasons)
    assert (found["hpu"], found["cpu"]) == ("AssertionError: built for torch 2.5", "")


@pytest.mark.parametrize(("lazy", "generation"), [(True, "GAUDI"), (False, "GAUDI3")])
def test_modes_generations_and_memory_keys(alone, lazy, generation):
    def describe():
        card = gaudi.install(lazy=lazy, generation=generation)
        accelerator = get_accelerator()
        accelerator.mark_step()
        stats = accelerator.memory_stats()
        assert stats["reserved_bytes.all.current"] == stats["Limit"] == accelerator.total_memory()
        return card.marked_steps, accelerator.is_graph_capture_supported(), accelerator.is_fp16_supported()

    assert alone(describe) == (int(lazy), lazy, generation != "GAUDI")


def test_under_gpu_migration_the_accelerator_is_hpu_and_the_card_is_bound(alone):
    def start():
        card = gaudi.install()
        importlib.import_module(gaudi.PACKAGE)  # as torch's own import does
        assert torch.cuda.device_count() == 8
        with mock.patch("logging.Logger.warning") as warning:
            get_accelerator().bind_device(1, 2)
        get_accelerator().synchronize()
        return get_accelerator().name, card.module_id, warning.called

    assert alone(start, PT_HPU_GPU_MIGRATION=1, HABANA_VISIBLE_MODULES="3,6") == ("hpu", "6", False)


def test_the_migration_variable_means_nothing_without_gaudi(alone):
    assert alone(lambda: vendors.cuda() and get_accelerator().name, PT_HPU_GPU_MIGRATION=1) == "cuda"


def test_a_start_through_a_device_mesh_is_logged_although_the_bridge_replaces_torchs_function(
    alone, tmp_path
):
    def start():
        gaudi.install()
        importlib.import_module(gaudi.PACKAGE)  # as torch's own import does, before ours
        dist.configure(log_dir=tmp_path)
        os.environ.update(RANK="1", WORLD_SIZE="2")  # and no master, so that it fails at once
        del os.environ["MASTER_ADDR"]
        with pytest.raises(ValueError, match="MASTER_ADDR"):
            torch.distributed.device_mesh.init_device_mesh("cpu", (2,))

    alone(start)
    [problem] = report(tmp_path)["problems"]
    assert problem["kind"] == "start_up"
    assert "MASTER_ADDR" in problem["message"]
