"""Each vendor's backend against a strict fake. Every test has a process of its own."""

import os
import sys
from unittest import mock

import pytest
import torch

from rankwise.accelerator import AcceleratorError, DeviceReport, get_accelerator, set_accelerator
from rankwise.testing import check_accelerator
from support import gaudi, vendors

pytestmark = vendors.needs_sim

FAKES = {
    "cuda": ("cuda", "nccl", vendors.cuda),
    "rocm": ("cuda", "nccl", lambda: vendors.cuda(rocm=True)),
    "xpu": ("xpu", "xccl", vendors.xpu),
    "xpu without fp64": ("xpu", "xccl", lambda: vendors.xpu(fp64=False)),
    "hpu, eager": ("hpu", "hccl", gaudi.install),
    "hpu, lazy": ("hpu", "hccl", lambda: gaudi.install(lazy=True)),
    "mps": ("mps", "gloo", vendors.mps),
}


@pytest.mark.parametrize("vendor", FAKES)
def test_every_vendor_passes_the_suite(alone, vendor):
    name, backend, install = FAKES[vendor]

    def check():
        install()
        set_accelerator(name)
        accelerator = get_accelerator()
        accelerator.bind_device(*((0, 1) if name == "mps" else (1, 2)))
        check_accelerator(accelerator)
        return accelerator.communication_backend_name(), accelerator.current_device_name()

    assert alone(check) == (backend, {"hpu": "hpu", "mps": "mps:0"}.get(name, f"{name}:1"))


def test_a_call_that_the_vendor_lacks_fails(alone):
    def check():
        gaudi.install()
        import habana_frameworks.torch.hpu as hpu

        for call in (
            lambda: hpu.synchronize(0),
            lambda: hpu.Event(blocking=True),
            lambda: hpu.Event().query(1),
        ):
            with pytest.raises(TypeError):
                call()
        assert not hasattr(hpu, "empty_cache")
        vendors.xpu()
        assert not hasattr(torch.xpu, "default_stream")
        with pytest.raises(TypeError):
            torch.xpu.Event(external=True)

    alone(check)


def test_the_suite_catches_a_backend_that_forgets_a_quirk(alone):
    def check():
        gaudi.install()
        set_accelerator("hpu")
        get_accelerator()._arguments = lambda index: () if index is None else (index,)
        with pytest.raises(AssertionError, match="devices: TypeError"):
            check_accelerator(get_accelerator())

    alone(check)


@pytest.mark.parametrize("env", [{}, {"CUDA_VISIBLE_DEVICES": "MIG-a,MIG-b"}])
def test_detecting_cuda_does_not_start_the_driver_or_import_other_vendors(alone, env):
    def detect():
        card = vendors.cuda()
        gaudi.install()
        accelerator = get_accelerator()
        return accelerator.name, accelerator.device_count(), card.started, "habana_frameworks" in sys.modules

    assert alone(detect, **env) == ("cuda", 2, False, False)


def test_an_installed_package_with_no_device_is_not_chosen(alone):
    def detect():
        vendors.cuda(0)
        vendors.xpu(0)
        gaudi.install(0)
        from rankwise.accelerator._selection import SELECTOR

        return {finding.name: finding.why_not for finding in SELECTOR.survey()}

    reasons = alone(detect)
    assert [reasons[name] for name in ("cuda", "xpu", "hpu")] == [
        f"torch.{name} finds no device" for name in ("cuda", "xpu", "hpu")
    ]


def bound(vendor, local_rank, local_size, count=4):
    card = FAKES[vendor][2](count) if vendor != "rocm" else vendors.cuda(count, rocm=True)
    try:
        get_accelerator().bind_device(local_rank, local_size)
    except AcceleratorError as error:
        return str(error)
    return card.index


@pytest.mark.parametrize(
    ("vendor", "env", "index"),
    [
        ("cuda", {}, 3),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b,GPU-c,GPU-d"}, 3),
        ("cuda", {"CUDA_VISIBLE_DEVICES": "GPU-c"}, 0),
        ("rocm", {"ROCR_VISIBLE_DEVICES": "2"}, 0),
        ("xpu", {"ZE_AFFINITY_MASK": "1.1"}, 0),
    ],
)
def test_local_rank_3_gets_its_device(alone, vendor, env, index):
    assert alone(bound, vendor, 3, 4, **env) == index


@pytest.mark.parametrize(
    ("vendor", "variable"), [("cuda", "CUDA_VISIBLE_DEVICES"), ("xpu", "ZE_AFFINITY_MASK")]
)
def test_two_ranks_do_not_share_the_only_device_that_their_list_finds(alone, vendor, variable):
    """The launcher lists devices 0 and 1 for `--num_gpus 2`, without asking how many the host has."""
    assert f"sees only 1 {vendor} device ({variable}=0,1)" in alone(
        bound, vendor, 1, 2, 1, **{variable: "0,1"}
    )


@pytest.mark.parametrize(("local_rank", "count"), [(0, 2), (3, 2), (1, 1)])
def test_more_ranks_than_devices_is_refused_on_every_rank(alone, local_rank, count):
    message = alone(bound, "cuda", local_rank, 4, count)
    assert "runs 4 ranks" in message
    assert f"only {count} cuda device" in message


def test_one_device_that_torchrun_hands_to_every_rank_is_refused(alone):
    def bind():
        import psutil

        psutil.Process.environ = lambda self: {"CUDA_VISIBLE_DEVICES": "2"}
        return bound("cuda", 1, 2)

    assert "CUDA_VISIBLE_DEVICES=2" in alone(bind, CUDA_VISIBLE_DEVICES="2", TORCHELASTIC_RUN_ID="job")


def test_each_rank_lists_only_its_own_mig_instance(alone):
    def bind():
        return bound("cuda", 1, 2), os.environ["CUDA_VISIBLE_DEVICES"]

    assert alone(bind, CUDA_VISIBLE_DEVICES="MIG-a,MIG-b") == (0, "MIG-b")


def test_on_rocm_the_hip_list_wins_and_the_outer_list_stays(alone):
    def narrowed():
        vendors.cuda(rocm=True)
        env = {"HIP_VISIBLE_DEVICES": "1,2", "CUDA_VISIBLE_DEVICES": "0", "ROCR_VISIBLE_DEVICES": "4,5,6"}
        get_accelerator().set_visible_devices_envs(env, [1])
        return env

    assert alone(narrowed) == {
        "HIP_VISIBLE_DEVICES": "2",
        "CUDA_VISIBLE_DEVICES": "2",
        "ROCR_VISIBLE_DEVICES": "4,5,6",
    }


def fake_distribution(folder, distribution, version, module, source=""):
    info = folder / f"{distribution.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {version}\n")
    (folder / f"{module}.py").write_text(source)


MATCHING = ".".join(torch.__version__.split(".")[:2]) + ".10+xpu"


@pytest.mark.parametrize(
    ("version", "source", "imported", "note"),
    [
        ("2.1.0", "import os; os._exit(127)", False, "does not match torch"),
        (MATCHING, "", True, "is in use"),
        (MATCHING, "import os; os.exit(127)", False, "failed with AttributeError"),
    ],
)
def test_ipex_is_imported_only_when_it_matches_torch(alone, tmp_path, version, source, imported, note):
    module = "intel_extension_for_pytorch"
    fake_distribution(tmp_path, "intel-extension-for-pytorch", version, module, source)

    def use():
        sys.path.append(str(tmp_path))
        vendors.xpu()
        accelerator = get_accelerator()
        assert module not in sys.modules  # detection has no need of it
        accelerator.synchronize()
        return module in sys.modules, accelerator._notes()[0]

    found, said = alone(use)
    assert found == imported
    assert note in said


def test_xpu_without_xccl_uses_the_older_bindings_or_says_what_is_missing(alone, tmp_path):
    fake_distribution(tmp_path, "oneccl-bind-pt", MATCHING, "oneccl_bindings_for_pytorch")

    def backend(path):
        sys.path.append(path)
        vendors.xpu(xccl=False)
        try:
            return get_accelerator().process_group_options(), get_accelerator().communication_backend_name()
        except AcceleratorError as error:
            return str(error)

    assert alone(backend, str(tmp_path)) == ({}, "ccl")
    assert "without xccl, and oneccl-bind-pt is not installed" in alone(backend, "nowhere")


@pytest.mark.parametrize("fp64", [True, False])
def test_fp64_on_xpu_goes_by_the_card(alone, fp64):
    assert alone(lambda: vendors.xpu(fp64=fp64) and get_accelerator().is_fp64_supported()) is fp64


def test_mps_is_for_one_process(alone):
    def detect():
        from unittest import mock

        from rankwise.accelerator import _selection

        vendors.mps()
        _selection._other_device_types = list  # the simulated device under the fake
        with mock.patch("logging.Logger.warning") as warning:
            name = get_accelerator().name
        return name, [call.args[0] % call.args[1:] for call in warning.call_args_list]

    assert alone(detect, WORLD_SIZE=1) == ("mps", [])
    name, (notice,) = alone(detect, WORLD_SIZE=2)
    assert name == "cpu"
    assert "not using mps: this job has 2 ranks" in notice
    assert "for one process" in alone(lambda: vendors.mps() and bound_mps(), DS_ACCELERATOR="mps")


def bound_mps():
    with pytest.raises(AcceleratorError) as refusal:
        get_accelerator().bind_device(0, 2)
    return str(refusal.value)


def test_one_process_on_mps_communicates_through_the_host(alone):
    def job():
        import rankwise.comm as dist

        vendors.mps()
        dist.init_distributed(verbose=False)
        dist.configure(enabled=True)
        tensor = torch.ones(2, device=get_accelerator().current_device_name())
        dist.all_reduce(tensor, dist.ReduceOp.AVG)
        summary = dist.log_summary(show_straggler=True, return_dict=True, print_log=False)
        return dist.get_backend(), tensor.tolist(), summary["summary"]["all_reduce"][8]["count"]

    assert alone(job, DS_ACCELERATOR="mps") == ("gloo", [1, 1], 1)


def test_the_cpu_is_chosen_with_the_reason_why_the_gpus_were_not(alone):
    def choose():
        from rankwise.accelerator import _selection

        _selection._other_device_types = list
        vendors.cuda()
        choice = _selection.SELECTOR.choice()
        return choice.name, choice.passed_over

    reason = "not using cuda: torch.cuda finds no device, with CUDA_VISIBLE_DEVICES=''"
    assert alone(choose, CUDA_VISIBLE_DEVICES="") == ("cpu", reason)


def test_a_range_with_a_domain_goes_to_nvidias_package(alone):
    def push():
        card, nvtx = vendors.cuda(), mock.Mock(__spec__=object())
        sys.modules["nvtx"] = nvtx
        get_accelerator().range_push("plain")
        get_accelerator().range_push("step", domain="train", category=3)
        get_accelerator().range_pop(domain="train")
        return card.ranges, [(name, options) for name, _, options in nvtx.mock_calls]

    pushed = {"message": "step", "domain": "train", "category": 3}
    assert alone(push) == (["plain"], [("push_range", pushed), ("pop_range", {"domain": "train"})])


def test_health_is_read_from_the_visible_gpu_without_starting_the_driver(alone):
    def read():
        card, nvml = vendors.cuda(4), mock.Mock(NVMLError=LookupError)
        sys.modules["pynvml"] = nvml
        nvml.nvmlDeviceGetHandleByIndex.side_effect = lambda index: index
        nvml.nvmlDeviceGetClockInfo.side_effect = lambda gpu, _: 1000 + gpu
        nvml.nvmlDeviceGetMaxClockInfo.return_value = 1980
        nvml.nvmlDeviceGetTemperature.side_effect = LookupError  # not supported
        nvml.nvmlDeviceGetCurrentClocksThrottleReasons.return_value = 0x1 | 0x4 | 0x40
        nvml.nvmlDeviceGetUtilizationRates.return_value.gpu = 95
        nvml.nvmlDeviceGetComputeRunningProcesses.return_value = ["another"]
        # Neither id is this process's, as in a container.
        uses = [mock.Mock(pid=-pid, smUtil=use, timeStamp=1) for pid, use in ((1, 60), (2, 35))]
        nvml.nvmlDeviceGetProcessUtilization.return_value = uses
        return get_accelerator().device_report(1), get_accelerator().device_report(7), card.started

    clocks = {"clock_mhz": 1003, "max_clock_mhz": 1980, "throttled": ("power", "temperature")}
    report = DeviceReport(**clocks, utilization=0.95, other_processes=1, others_utilization=0.35)
    assert alone(read, CUDA_VISIBLE_DEVICES="2,3") == (report, DeviceReport(), False)


@pytest.mark.parametrize(
    ("known_as", "env"),
    [("GPU-5e1f-0", {}), ("MIG-5e1f-0", {}), ("MIG-77c2", {"CUDA_VISIBLE_DEVICES": "MIG-77c2"})],
    ids=["a GPU", "an instance that a container was given", "a listed instance"],
)
def test_a_mig_instance_has_the_health_of_its_gpu(alone, known_as, env):
    def read():
        card, nvml = vendors.cuda(), mock.Mock(NVMLError=LookupError)
        sys.modules["pynvml"] = nvml
        nvml.nvmlDeviceGetHandleByUUID.side_effect = {known_as: known_as[:3]}.__getitem__
        nvml.nvmlDeviceGetHandleByIndex.side_effect = LookupError
        nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle.side_effect = {"MIG": "GPU"}.__getitem__
        for query in ("ClockInfo", "MaxClockInfo", "Temperature", "CurrentClocksThrottleReasons"):
            getattr(nvml, f"nvmlDeviceGet{query}").side_effect = lambda handle, *_: {"GPU": 4}[handle]
        if not env:
            card.init()
        return get_accelerator().device_report(0), card.started

    figures = {"clock_mhz": 4, "max_clock_mhz": 4, "temperature_c": 4, "throttled": ("power",)}
    report, has_started = alone(read, **env)
    assert ({name: getattr(report, name) for name in figures}, has_started) == (figures, not env)


def test_an_amd_gpu_is_found_by_its_address_and_gives_what_it_has(alone):
    def read():
        card, smi = vendors.cuda(rocm=True), mock.Mock()
        sys.modules["amdsmi"] = smi
        card.init()
        smi.amdsmi_get_processor_handle_from_bdf.side_effect = {"0000:c1:00.0": "gpu"}.__getitem__
        smi.amdsmi_get_gpu_activity.return_value = {"gfx_activity": 80}
        smi.amdsmi_get_clock_info.return_value = {"clk": 1200, "max_clk": 2100}
        smi.amdsmi_get_temp_metric.return_value = "N/A"
        smi.amdsmi_get_gpu_process_list.return_value = [{"memory_usage": {"vram_mem": n}} for n in (0, 9, 9)]
        smi.amdsmi_get_gpu_metrics_info.side_effect = [
            {"ppt_residency_acc": 5, "socket_thm_residency_acc": count, "vr_thm_residency_acc": "N/A"}
            for count in (1, 2)
        ]
        return [get_accelerator().device_report(1) for _ in range(2)]

    figures = {"utilization": 0.8, "clock_mhz": 1200, "max_clock_mhz": 2100, "other_processes": 1}
    figures |= {"device_frees": 3, "allocator_retries": 1}
    assert alone(read) == [DeviceReport(**figures), DeviceReport(**figures, throttled=("temperature",))]


@pytest.mark.skipif(not hasattr(torch.xpu, "utilization"), reason="this torch cannot read an Intel GPU")
def test_an_intel_gpu_gives_what_needs_no_root(alone):
    def read():
        card = vendors.xpu()
        before = get_accelerator().device_report()
        card.init()
        return before, get_accelerator().device_report()

    after = DeviceReport(utilization=0.7, clock_mhz=1600, device_frees=3, allocator_retries=1)
    assert alone(read) == (DeviceReport(), after)
