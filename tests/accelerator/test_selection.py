"""Choosing an accelerator. Each test has a selector of its own, so the process's choice stays as it is."""

import inspect
import logging
import subprocess
import sys

import pytest
import torch
from torch.torch_version import TorchVersion

from rankwise.accelerator import Accelerator, AcceleratorError, _selection
from rankwise.accelerator._common import installation
from rankwise.accelerator._selection import Selector
from rankwise.accelerator._torch import require_supported_torch
from rankwise.testing import check_accelerator
from support.vendors import needs_sim

ABSENT = ["cuda", "xpu", "hpu", "mps"]
ANSWER_WITHOUT_A_DEVICE = {
    *(
        "device_name",
        "communication_backend_name",
        "is_available",
        "device_count",
        "on_accelerator",
        "random",
    ),
    *("is_synchronized_device", "use_host_timers", "resolves_data_dependency", "handles_memory_backpressure"),
    *("export_envs", "visible_devices_envs", "set_visible_devices_envs", "is_pinned"),
    *("is_graph_capture_supported", "is_triton_supported", "get_compile_backend", "set_compile_backend"),
    *("range_push", "range_pop", "mark_step", "unpin_memory"),
}


@pytest.fixture
def choose(monkeypatch):
    def run(value=None, **plugins):
        monkeypatch.delenv("DS_ACCELERATOR", raising=False)
        if value is not None:
            monkeypatch.setenv("DS_ACCELERATOR", value)
        monkeypatch.setattr(_selection, "_plugins", lambda: plugins)
        return Selector().choice()

    return run


def absent(choose, name):
    accelerator = choose(name).accelerator
    if accelerator.is_available():
        pytest.skip(f"this machine has {name}")
    return accelerator


class Minimal(Accelerator):
    name = "cpu"

    def communication_backend_name(self):
        return "gloo"


@pytest.mark.parametrize("value", ["cpu", "CPU", " Cpu\r\n"])
def test_the_variable_takes_any_case_and_blanks(choose, value):
    assert choose(value).name == "cpu"


@pytest.mark.parametrize("value", ["", "  "])
def test_an_empty_variable_means_detection_which_is_silent(choose, value, caplog):
    assert choose(value).why == "it is the first that has a device"
    assert not caplog.records


@pytest.mark.parametrize(
    ("value", "guess"), [("gpu", "cuda"), ("cuda:0", "cuda"), ("gaudi2", "hpu"), ("rocm", "cuda")]
)
def test_a_wrong_name_gets_the_choices_and_a_suggestion(choose, value, guess):
    with pytest.raises(AcceleratorError) as refusal:
        choose(value)
    assert str(refusal.value) == (
        f"DS_ACCELERATOR={value!r} is not an accelerator. Did you mean {guess!r}? "
        "Choices: cpu, cuda, hpu, mps, sim, xpu."
    )


@pytest.mark.parametrize("value", ["meta", "nn", "../x", "a b"])
def test_a_name_that_is_no_device_module_is_refused(choose, value):
    with pytest.raises(AcceleratorError, match="is not an accelerator"):
        choose(value)


@pytest.mark.parametrize("name", ABSENT)
def test_an_absent_accelerator_answers_to_its_name(choose, name):
    accelerator = absent(choose, name)
    assert (accelerator.device_name(), accelerator.device_count()) == (name, 0)
    assert accelerator.communication_backend_name() == {"cuda": "nccl", "xpu": "xccl", "hpu": "hccl"}.get(
        name, "gloo"
    )
    assert not accelerator.is_graph_capture_supported()
    assert not accelerator.is_triton_supported()


@pytest.mark.parametrize("name", ABSENT)
def test_every_use_of_an_absent_accelerator_names_the_variable_and_the_fix(choose, name):
    accelerator = absent(choose, name)
    public = {member for member in dir(Accelerator) if not member.startswith("_")}

    def use(member):
        found = getattr(accelerator, member)
        parameters = inspect.signature(found).parameters.values()
        found(*(0 for each in parameters if each.default is each.empty and each.kind != each.VAR_POSITIONAL))

    answers = {"backend_limits", "pin_empty", "pin_empty_like", *["process_group_options"] * (name != "cuda")}
    answers |= {"communication_device_name"} if name == "mps" else set()
    for member in sorted(public - ANSWER_WITHOUT_A_DEVICE - answers):
        with pytest.raises(AcceleratorError, match=rf"^DS_ACCELERATOR={name} asks for .* (Install|Use) "):
            use(member)
    with pytest.raises(AcceleratorError, match="asks for"):
        accelerator.pin_empty_like(torch.ones(1))
    with pytest.raises(AcceleratorError, match="habana-torch-plugin" if name == "hpu" else "torch"):
        accelerator.bind_device(0, 1)


def test_our_variable_beats_deepspeeds_and_is_the_one_that_errors_name(choose, monkeypatch):
    monkeypatch.setenv("RANKWISE_ACCELERATOR", " ")
    assert choose("cpu").why == "DS_ACCELERATOR=cpu asks for it"
    monkeypatch.setenv("RANKWISE_ACCELERATOR", "hpu")
    with pytest.raises(AcceleratorError, match=r"^RANKWISE_ACCELERATOR=hpu .* set RANKWISE_ACCELERATOR=cpu"):
        choose("cpu").accelerator.synchronize()


def test_an_older_torch_is_refused_without_advising_pip_on_gaudi(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.8.0a0+git1234"))
    require_supported_torch()
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.7.1+hpu.1.22.0"))
    with pytest.raises(ImportError, match=r"this is torch 2\.7\.1.*release 1\.23"):
        require_supported_torch()


def test_set_accelerator_beats_the_variable(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "nonsense")
    selector, mine = Selector(), Minimal()
    selector.choose(" XPU")
    assert selector.choice().accelerator.name == "xpu"
    assert selector.for_device_type("cpu").name == "cpu"
    assert selector.choice().accelerator.name == "xpu"
    selector.choose(mine)
    assert selector.choice().accelerator is selector.for_device_type("cpu") is mine


@pytest.mark.parametrize("wrong", [None, Minimal, object(), ""])
def test_set_accelerator_refuses_anything_else_and_keeps_its_choice(wrong):
    selector = Selector()
    selector.choose("cpu")
    with pytest.raises(AcceleratorError):
        selector.choose(wrong)
    assert selector.choice().name == "cpu"


def test_a_plugin_with_a_device_comes_first(choose):
    class Absent(Minimal):
        name = "npu"

    assert choose(absent=lambda: Absent, mine=lambda: Minimal).name == "mine"
    assert choose("CPU", mine=lambda: Minimal).name == "cpu"


class Nameless(Accelerator):
    def communication_backend_name(self):
        return "gloo"


@pytest.mark.parametrize(
    ("load", "reason"),
    [
        (lambda: __import__("no_such_vendor"), "No module named 'no_such_vendor'"),
        (lambda: sys.exit(3), "SystemExit: 3"),
        (lambda: dict, "not a subclass of Accelerator"),
        (lambda: Accelerator, "abstract"),
        (lambda: Nameless, "must set `name`"),
    ],
)
def test_a_broken_plugin_stops_no_other_and_its_reason_is_kept(choose, caplog, load, reason):
    with caplog.at_level(logging.WARNING, "rankwise"):
        assert choose(broken=load, mine=lambda: Minimal).name == "mine"
    assert reason in caplog.text
    with pytest.raises(AcceleratorError, match=reason):
        choose("broken", broken=load)


@needs_sim
def test_any_other_device_that_torch_knows_works_with_no_code_of_ours(alone):
    def detect():
        from rankwise.accelerator import get_accelerator
        from rankwise.testing._sim.install import install

        install()
        del _selection._BUILT_IN["sim"]  # now it is a device that some vendor's package registered
        accelerator = get_accelerator()
        check_accelerator(accelerator)
        return (
            type(accelerator).__name__,
            accelerator.device_name(0),
            accelerator.communication_backend_name(),
        )

    assert alone(detect) == ("OtherAccelerator", "sim:0", "sim")


def test_importing_and_naming_an_accelerator_loads_no_torch():
    program = """
import os, sys
from rankwise.accelerator import get_accelerator, set_accelerator
for name in ("cpu", "cuda", "xpu", "hpu", "mps"):
    set_accelerator(name)
    accelerator = get_accelerator()
    accelerator.device_name(), accelerator.export_envs(), accelerator.set_visible_devices_envs({}, [0])
print(sorted({"torch", "numpy"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout == "[]\n"


@pytest.mark.parametrize(
    ("build", "files", "visible", "expected"),
    [
        (None, ["nvidiactl", "dri"], None, "cpu"),
        ("cuda", ["dri"], None, "cpu"),
        ("cuda", ["nvidiactl"], "2,3", "cuda"),
        ("cuda", ["nvidiactl"], "", None),
        ("cuda", ["dxg"], None, None),
        ("cuda", ["libcuda"], None, None),
        ("hip", ["kfd"], None, "cuda"),
        ("xpu", ["dri"], None, None),
    ],
)
def test_a_launcher_tells_the_accelerator_from_the_build_and_the_driver(
    monkeypatch, tmp_path, build, files, visible, expected
):
    for toolkit in ("cuda", "hip", "xpu"):
        monkeypatch.setattr(torch.version, toolkit, "1" if toolkit == build else None, raising=False)
    monkeypatch.setattr(installation, "_has_cuda_driver", lambda: "libcuda" in files)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    for name in files:
        (tmp_path / name).touch()
    assert installation.evident_accelerator(tmp_path) == expected
