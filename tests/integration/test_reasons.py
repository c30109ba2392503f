"""On other projects' stacks, each reason is found at its line, and its advice names that stack's setting."""

import functools
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]

SCRIPT = Path(__file__).with_name("faulty_stacks.py")

# For each reason: the comment on its line, and words of the advice under Trainer and under Lightning.
REASONS = {
    "checkpoint": ("{}", "save_steps", "every_n_train_steps"),
    "evaluation": ("evaluation", "eval_dataset", "validation_step"),
    "no_workers": ("no_workers", "dataloader_num_workers|no core", "Set num_workers|no core"),
    "worker_restart": ("worker_restart", "dataloader_persistent_workers", " persistent_workers"),
    "recompile": ("recompile", "pad_to_multiple_of", "dynamic=True"),
    "debug_mode": (None, "set_detect_anomaly", "detect_anomaly=False"),
    "explicit_collect": ("explicit_collect", "Remove that call", "Remove that call"),
    "oversubscription": (None, "OMP_NUM_THREADS", "OMP_NUM_THREADS"),
    "accumulation_sync": ("{} accumulation_sync", "sync_each_batch", "accumulate_grad_batches"),
    "small_calls": ("{} small_calls", "one tensor", "sync_dist"),
    "growing_graph": ("growing_graph", "detach", "detach"),
    "unfused_optimizer": (None, "adamw_torch_fused", "fused=True"),
}
TRAINERS = "trainer", "lightning"


@pytest.fixture(scope="module")
def summary_of(tmp_path_factory):
    @functools.cache
    def run(stack):
        folder, jobs = (
            tmp_path_factory.mktemp(stack),
            [*REASONS, "healthy"] if stack in TRAINERS else ["checkpoint"],
        )
        env = {**os.environ, "OMP_NUM_THREADS": "1"}
        subprocess.run([sys.executable, SCRIPT, folder, stack, *jobs], env=env, check=True)
        return folder

    @functools.cache
    def summary(stack, job):
        command = [sys.executable, "-m", "rankwise", "report", run(stack) / job / "logs", "--json"]
        return json.loads(subprocess.check_output(command))

    return summary


def finding_of(summary, reason):
    found = [own for own in summary["findings"] if own["reason"] == reason]
    assert found, summary["findings"]
    return found[0]


def comment_at(where):
    number = int(re.fullmatch(rf".*{SCRIPT.name}:(\d+) in \S+", where)[1])
    return SCRIPT.read_text().splitlines()[number - 1].partition("  # ")[2]


@pytest.mark.parametrize("reason", REASONS)
@pytest.mark.parametrize("stack", TRAINERS)
def test_a_reason_has_its_line_and_the_stacks_advice(summary_of, stack, reason):
    finding, (comment, *advice) = finding_of(summary_of(stack, reason), reason), REASONS[reason]
    assert re.search(advice[TRAINERS.index(stack)], finding["advice"])
    if comment:
        assert comment_at(finding["where"]) == comment.format(stack).replace(
            "trainer accumulation_sync", "trainer"
        )


@pytest.mark.parametrize(("reason", "steps"), [("checkpoint", 20), ("evaluation", 20), ("worker_restart", 8)])
@pytest.mark.parametrize("stack", TRAINERS)
def test_periods_are_exact(summary_of, stack, reason, steps):
    assert f"every {steps} steps (4 times)" in finding_of(summary_of(stack, reason), reason)["message"]


@pytest.mark.parametrize("stack", TRAINERS)
def test_thirty_numbers_are_thirty_calls(summary_of, stack):
    evidence = finding_of(summary_of(stack, "small_calls"), "small_calls")["evidence"]
    assert (evidence["calls_per_step"], evidence["bytes"]) == (pytest.approx(30, abs=2), 4)


@pytest.mark.parametrize("stack", TRAINERS)
def test_where_the_line_only_starts_the_trainer_its_function_is_named(summary_of, stack):
    message = finding_of(summary_of(stack, "checkpoint"), "checkpoint")["message"]
    assert re.search(r"\(in (transformers|lightning)'s \w*save", message)


@pytest.mark.parametrize("stack", TRAINERS)
def test_evaluating_on_all_ranks_and_saving_promises_little(summary_of, stack):
    summary = summary_of(stack, "healthy")
    assert {own["reason"] for own in summary["findings"]} <= {None, "checkpoint"}
    # A loaded machine adds waiting for a core and for the other rank.
    assert sum(own["lost_share"] for own in summary["findings"] if own["cause"] in ("code", "input")) < 0.15
    times = 5 if stack == "trainer" else 4  # it also does both after the last step
    assert summary["time_s"]["evaluation"] == pytest.approx(times * 8 * 0.1, rel=0.3)
    assert 0.3 < summary["time_s"]["checkpoint"] < 1  # one rank of two, for 0.2 s each time


@pytest.mark.parametrize(
    ("stack", "advice"), [("accelerate", "accelerator.save_state"), ("deepspeed", "engine.save_checkpoint")]
)
def test_a_loop_on_another_stack_gets_that_stacks_advice(summary_of, stack, advice):
    finding = finding_of(summary_of(stack, "checkpoint"), "checkpoint")
    assert (comment_at(finding["where"]), advice in finding["advice"]) == (stack, True)


def test_the_settings_in_the_advice_exist():
    import accelerate
    import deepspeed
    import lightning
    import transformers
    from lightning.pytorch import callbacks, plugins, strategies

    from rankwise.logging._analysis.findings.stacks import _SETTINGS

    torch_adam = deepspeed.runtime.config.TORCH_ADAM_PARAM
    owners = {
        "Trainer": [
            transformers.TrainingArguments,
            transformers.Trainer,
            transformers.DataCollatorWithPadding,
        ],
        "Lightning": [
            lightning.Trainer,
            lightning.Trainer.fit,
            lightning.LightningModule,
            lightning.LightningModule.log,
        ],
        "Fabric": [lightning.Fabric],
        "Accelerate": [accelerate.Accelerator, accelerate.utils.TorchDynamoPlugin],
        "DeepSpeed": [deepspeed.DeepSpeedEngine],
    }
    owners["Trainer"] += [
        transformers.trainer_pt_utils.AcceleratorConfig,
        accelerate.utils.GradientAccumulationPlugin,
    ]
    owners["Lightning"] += [callbacks.ModelCheckpoint, plugins.AsyncCheckpointIO, strategies.DDPStrategy]
    arguments = transformers.TrainingArguments.__dataclass_fields__
    values = {*transformers.training_args.OptimizerNames._value2member_map_, torch_adam, "set_detect_anomaly"}
    values |= {*arguments["train_sampling_strategy"].metadata["choices"]}
    for stack, own in owners.items():
        known = values.union(*map(dir, own), *(inspect.signature(owner).parameters for owner in own))
        named = {
            name for advice in _SETTINGS.values() for name in re.findall(r"\w+_\w+", advice.get(stack, ""))
        }
        assert named
        assert named <= known
