"""docs/from-deepspeed.md against the installed DeepSpeed: its list of differences, and its ported script."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rankwise.accelerator
import rankwise.comm
from rankwise._common.addresses import free_port

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]

PAGE = (Path(__file__).parents[2] / "docs" / "from-deepspeed.md").read_text()
BIN = Path(sys.executable).parent


def unwrapped(function):
    """DeepSpeed's timing decorator hides the signature of the function in its closure."""
    if getattr(function, "__name__", "") != "log_wrapper":
        return function
    return inspect.getclosurevars(function).nonlocals["func"]


def parameter_differences(theirs, ours):
    """Their parameters that we lack, have at another position, or give another default."""
    own = inspect.signature(ours).parameters
    passes_on = any(each.kind is each.VAR_KEYWORD for each in own.values())
    for position, (name, parameter) in enumerate(inspect.signature(unwrapped(theirs)).parameters.items()):
        if name not in own:
            if not passes_on:
                yield name
        elif list(own).index(name) != position or own[name].kind is not parameter.kind:
            yield name
        elif parameter.default is not parameter.empty and name not in ("log_name", "debug"):
            # The two `ReduceOp`s are compared by name. `log_name` and `debug` default to "work it out".
            defaults = [getattr(each.default, "name", each.default) for each in (parameter, own[name])]
            if defaults[0] != defaults[1]:
                yield name


def differences(prefix, theirs, ours):
    for name, value in theirs.items():
        if name.startswith("_"):
            continue
        if not hasattr(ours, name):
            yield f"{prefix}{name}"
        elif inspect.isfunction(value) or name == "P2POp":
            own = inspect.getattr_static(type(ours), name, None) or getattr(ours, name)
            if not isinstance(own, property):  # DeepSpeed's stubs of properties take no arguments either
                yield from (f"{prefix}{name}({each})" for each in parameter_differences(value, own))


def test_every_difference_in_names_and_parameters_is_in_the_list(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    import deepspeed.accelerator
    import deepspeed.comm
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
    from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator

    def defined_in(module, package):
        return {
            k: v for k, v in vars(module).items() if str(getattr(v, "__module__", "")).startswith(package)
        }

    comm = defined_in(deepspeed.comm, ("deepspeed.comm.comm", "deepspeed.comm.reduce_op"))
    module = defined_in(deepspeed.accelerator, "deepspeed.accelerator")
    assert len(comm) > 40
    found = {
        *differences("dist.", comm, rankwise.comm),
        *differences("ReduceOp.", deepspeed.comm.ReduceOp.__members__, rankwise.comm.ReduceOp),
        *differences("comms_logger.", vars(type(deepspeed.comm.comms_logger)), rankwise.comm.comms_logger),
        *differences("accelerator.", module, rankwise.accelerator),
    }
    for kind in (deepspeed.accelerator.DeepSpeedAccelerator, CPU_Accelerator, CUDA_Accelerator):
        found.update(differences("get_accelerator().", vars(kind), rankwise.accelerator.get_accelerator()))

    table = PAGE.partition("## Names and parameters")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\S*)` \| (.*?) \|", table, re.MULTILINE)
    listed = {f"{owner}.{name}" for owner, names in rows for name in re.findall(r"`(.*?)`", names)}
    assert (sorted(found - listed), sorted(listed - found)) == ([], [])


def run(folder, side, *launcher):
    """The script without the lines that the other side of the diff has."""
    ((diff,), (config,)) = (
        re.findall(rf"^```{kind}\n(.*?)^```", PAGE, re.S | re.M) for kind in ("diff", "hjson")
    )
    lines = [line[1:] for line in diff.splitlines() if line[:1] in ("", " ", side)]
    (folder / "train.py").write_text("\n".join(lines))
    (folder / "ds_config.json").write_text(config)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RANKWISE_")}
    environment |= {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "DS_ACCELERATOR": "cpu"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    flags = ["--num_gpus", "2", "--master_addr", "127.0.0.1", "--master_port", str(free_port())]
    command = [*launcher, *flags, "train.py"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_ported_script_trains_alike_and_logs_the_engines_calls(tmp_path):
    before = run(tmp_path, "-", BIN / "deepspeed", "--hostfile", "none")
    after = run(tmp_path, "+", sys.executable, "-m", "rankwise", "run", "--hostfile=")
    losses = [re.findall(r"loss (\d\.\d+)", output) for output in (before, after)]
    assert losses[0] == losses[1] != []
    assert "Calls of rank 0" in after
    # The script itself calls only all_reduce. ZeRO gathers the updated parameters.
    assert re.search(r"^all_gather_into_tensor ", after, re.MULTILINE), after
