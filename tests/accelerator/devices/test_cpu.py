import pickle

import psutil
import pytest
import torch

from rankwise.accelerator import Accelerator, AcceleratorError
from rankwise.accelerator._common.host_memory import free_and_total
from rankwise.accelerator._devices.cpu import CpuAccelerator
from rankwise.testing import check_accelerator

MIB = 1 << 20


def test_the_cpu_passes_the_suite_and_keeps_its_random_numbers(alone):
    def check():
        before = torch.get_rng_state()
        check_accelerator(CpuAccelerator())
        return torch.equal(torch.get_rng_state(), before)

    assert alone(check)


class Plugin(Accelerator):
    name = "cpu"

    def communication_backend_name(self):
        return "gloo"


@pytest.mark.parametrize("kind", [CpuAccelerator, Plugin])
def test_every_rank_shares_the_one_cpu(kind):
    cpu = pickle.loads(pickle.dumps(kind()))
    assert type(cpu) is kind
    assert cpu.default_generator(5) is torch.default_generator
    assert (cpu.is_synchronized_device(), cpu.export_envs(), cpu._slots()) == (True, ["GLOO"], None)
    cpu.bind_device(5, 8)
    cpu.set_device(5)
    assert (cpu.device_name(5), cpu.current_device_name(), cpu.current_device()) == ("cpu", "cpu", 0)


def test_an_event_must_be_recorded_before_it_is_timed():
    cpu = CpuAccelerator()
    with pytest.raises(AcceleratorError, match="record"):
        cpu.Event().elapsed_time(cpu.current_stream().record_event())


def test_legacy_tensor_types_take_sizes_or_values():
    cpu = CpuAccelerator()
    assert cpu.HalfTensor(2, 3).shape == (2, 3)
    assert cpu.LongTensor([2, 3]).tolist() == [2, 3]


def test_ranges_appear_in_the_profiler():
    cpu = CpuAccelerator()
    with torch.autograd.profiler.profile() as profile:
        cpu.range_push("forward")
        torch.ones(1)
        cpu.range_pop()
        cpu.range_pop()  # one too many is harmless, as in NVTX
    (ones,) = (event for event in profile.function_events if event.name == "aten::ones")
    assert ones.cpu_parent.name == "forward"


def test_an_unknown_compile_backend_is_refused_with_the_choices():
    with pytest.raises(AcceleratorError, match=r"'inductr' is not a backend.*inductor"):
        CpuAccelerator().set_compile_backend("inductr")


def machine(root, groups, mounts, files):
    for name, text in {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


V2 = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = "35 25 0:31 /docker/abc /sys/fs/cgroup/memory ro,nosuid master:9 - cgroup cgroup rw,memory"


def test_a_limit_on_a_parent_group_binds_and_cached_files_count_as_free(tmp_path):
    files = {
        "sys/fs/cgroup/job/step/memory.max": "max",
        "sys/fs/cgroup/job/memory.max": 100 * MIB,
        "sys/fs/cgroup/job/memory.current": 70 * MIB,
        "sys/fs/cgroup/job/memory.stat": f"active_file 1\ninactive_file {20 * MIB}",
    }
    assert free_and_total(machine(tmp_path, "0::/job/step", V2, files)) == (50 * MIB, 100 * MIB)


def test_the_older_control_groups_are_read_as_docker_mounts_them(tmp_path):
    files = {
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 64 * MIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 65 * MIB,
    }
    groups = "5:cpu,cpuacct:/other\n4:memory:/docker/abc"
    assert free_and_total(machine(tmp_path, groups, V1, files)) == (0, 64 * MIB)


@pytest.mark.parametrize("limit", ["max", 2**63 - 4096, "", None])
def test_with_no_limit_the_figure_is_the_machines(tmp_path, limit):
    if limit is not None:
        machine(tmp_path, "0::/", V2, {"sys/fs/cgroup/memory.max": limit})
    assert free_and_total(tmp_path)[1] == psutil.virtual_memory().total
