"""A trace of torch.profiler gets the same report as a log. The expected figures are the planted ones."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.cli import main
from rankwise.logging._analysis.pipeline import analyse
from rankwise.logging._analysis.summarize import summary_of
from rankwise.logging._storage.reader import read_run
from rankwise.logging._storage.traces.frames import users_frame
from rankwise.logging._storage.traces.kernels import KINDS, kind_of
from rankwise.logging._storage.traces.tracks import EVENT, Track, inside, union
from support.traces import ALL_REDUCE, BF16, Tracer, save

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def report(path):
    run = read_run(path)
    return summary_of(run, analyse(run.job))


@pytest.fixture
def of(tmp_path):
    def read(*tracers, year=2026):
        for own in tracers:
            own.save(tmp_path / f"host_{own.rank + 900}.pt.trace.json.gz", year)
        return report(tmp_path)

    return read


def reasons(summary):
    return [(own.cause, own.reason) for own in summary.findings]


def without(tracer, unwanted):
    tracer.events = [own for own in tracer.events if not unwanted(own)]
    return tracer


def data_parallel(size, steps, slow=(), **options):
    """A step computes for 8.1 ms, and 6 ms more on the slow ranks, and then reduces for 6 ms."""
    length = 8100 + 6000 * bool(slow) + 6000

    def reduce(own):
        number = sum(event["name"] == ALL_REDUCE for event in own.events)
        own.collective(6000, until=1020 + number * length + length - 6100)

    return [
        Tracer(rank, size, **options).train(steps, after=reduce, device=350 if rank in slow else 200)
        for rank in range(size)
    ]


# One rank


@pytest.mark.parametrize("year", [2021, 2026])
def test_a_healthy_job_has_its_steps_phases_and_kernels_and_no_finding(of, year):
    summary = of(Tracer().train(), year=year)
    assert (summary.steps.count, summary.findings, summary.problems) == (3, (), ())
    assert summary.steps.avg_step_ms == pytest.approx(8.1, abs=0.02)
    phases = summary.steps.phases_ms
    assert [phases.forward, phases.backward, phases.optimizer] == pytest.approx([4, 4, 0.1], abs=0.02)
    assert summary.device.idle_share < 0.01
    assert (summary.status, summary.goodput, summary.metadata.accelerator) == ("unknown", None, "cuda")
    kernels = [(own.name, own.kind, own.count, own.total_ms) for own in summary.kernels]
    assert kernels == [
        (BF16, "matrix product", 120, 24),
        ("multi_tensor_apply_kernel", "elementwise", 3, 0.3),
    ]
    assert summary.kernels[0].share == pytest.approx(24 / 24.3)


def test_idle_time_that_may_be_the_profilers_is_measured_and_saves_nothing(of):
    summary = of(Tracer().train(host=400))
    assert summary.device.idle_share == pytest.approx(0.5, abs=0.02)
    assert (summary.findings, summary.recoverable_share or 0) == ((), 0)
    assert "may be the profiler's own" in summary.notes[0]


@pytest.mark.parametrize("steps", [1, 3, 12])
def test_a_launch_bound_job_is_promised_only_what_the_profiler_cannot_explain(of, steps):
    summary = of(Tracer().train(steps, host=100, device=5))
    assert reasons(summary) == [("idle", "launch_bound")]
    assert summary.device.idle_share == pytest.approx(0.93, abs=0.03)
    assert 0.25 < summary.recoverable_share < 0.4


@pytest.mark.parametrize("runtime", ["cuda", "hip"])
@pytest.mark.parametrize(("stacks", "where"), [(False, "aten::item"), (True, "model.py:30 in forward")])
def test_syncs_are_named_by_the_programs_function_or_else_the_operator(of, runtime, stacks, where):
    summary = of(Tracer(runtime=runtime, stacks=stacks).train(after_layer=Tracer.item, host=300))
    assert reasons(summary) == [("idle", "host_sync")]
    assert (summary.findings[0].where, summary.findings[0].evidence["syncs_per_step"]) == (where, 20)


def test_one_read_of_the_loss_in_each_step_is_no_finding(of):
    assert of(Tracer().train(after=Tracer.item)).findings == ()


def test_a_pageable_copy_is_found_though_the_device_is_not_idle_in_it(of):
    summary = of(Tracer().train(before=lambda own: own.pageable_copy(8100)))
    assert reasons(summary) == [("idle", "pageable_copy")]
    assert (summary.findings[0].where, summary.device.idle_share < 0.02) == ("aten::to", True)
    assert summary.recoverable_share == pytest.approx(0.5, abs=0.03)


def test_frees_outside_operators_are_empty_cache_and_inside_one_are_the_allocators_retries(of):
    def retry(own):
        with own.span("aten::empty", "cpu_op"):
            own.free(27, 300)

    emptied = of(Tracer().train(after=lambda own: own.free(27, 300)))
    assert reasons(emptied) == [("memory", "empty_cache")]
    assert emptied.findings[0].evidence["device_frees_per_step"] == 27
    assert emptied.recoverable_share == pytest.approx(0.5, abs=0.03)
    assert reasons(of(Tracer().train(after=retry))) == [("memory", "allocator_retries")]


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("_SingleProcessDataLoaderIter", "no_workers"), ("_MultiProcessingDataLoaderIter", None)],
)
def test_a_loader_costs_the_time_in_which_the_device_waits_for_it(of, kind, reason):
    summary = of(Tracer(stacks=True).train(before=lambda own: own.load(8100, kind), after=Tracer.item))
    assert reasons(summary) == [("input", reason)]
    assert (summary.findings[0].where, summary.metadata.script) == ("data.py:12 in __getitem__", "train.py")
    assert summary.recoverable_share == pytest.approx(0.5, abs=0.02)
    assert "no core to spare" not in summary.findings[0].advice


def test_a_loader_that_the_device_hides_is_no_finding(of):
    assert of(Tracer().train(10, before=lambda own: own.load(4000))).findings == ()


@pytest.mark.parametrize(
    ("kernel", "is_slow"),
    [
        ("ampere_sgemm_128x64_nn", True),
        ("sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize128x128x8_stage3_warpsize2x2x1_ffma", True),
        ("Cijk_Ailk_Bljk_S_B_Bias_HAS_SAV_UserArgs_MT256x256x16", True),
        ("sm90_xmma_gemm_f32f32_tf32f32_f32_tn_n_tilesize128x128x32", False),
        ("void cutlass::Kernel<cutlass_80_tensorop_s1688gemm_128x64_32x6_nt_align1>", False),
        ("Cijk_Ailk_Bljk_BBS_BH_Bias_HAS_SAV_UserArgs_MT256x256x64", False),
    ],
)
def test_float32_is_known_by_the_kernels(of, kernel, is_slow):
    assert reasons(of(Tracer().train(kernel=kernel))) == [("compute", "float32")] * is_slow


def test_a_device_without_matrix_units_is_not_told_to_use_them(tmp_path):
    document = Tracer().train(kernel="maxwell_sgemm_128x64_nn").document()
    document["deviceProperties"][0]["computeMajor"] = 6
    assert report(save(tmp_path / "trace.json", document)).findings == ()


def test_steps_are_found_without_a_schedule_and_without_the_hosts_operators(of):
    unmarked = of(Tracer().train(4, marks=False))
    assert (unmarked.steps.count, round(unmarked.steps.avg_step_ms, 1)) == (4, 8.1)

    def rare_kernels(own):
        for number in range(8):
            own.launch(f"kernel_{number}", 0)

    bare = Tracer().train(4, before=rare_kernels)
    summary = of(without(bare, lambda own: own["cat"] in ("cpu_op", "user_annotation")))
    assert (summary.steps.count, round(summary.steps.avg_step_ms, 1), summary.findings) == (4, 8.1, ())
    assert "how its kernels repeat" in summary.notes[0]


def test_a_last_step_in_which_the_loop_ended_is_none(of):
    tracer = Tracer().train()
    with tracer.span("ProfilerStep#13"):
        tracer.load(5)
    assert of(tracer).steps.count == 3


def test_idle_time_is_not_guessed_where_a_graphs_kernels_are_missing(of):
    summary = of(Tracer().train(after=lambda own: own.call("GraphLaunch", 50_000)))
    assert (summary.device.idle_share, summary.findings) == (None, ())
    assert "lacks a captured graph's kernels" in summary.notes[0]


def test_kernels_without_a_time_and_other_devices_are_named_and_left_out(of):
    tracer = Tracer().train()
    tracer.add("kernel", "elsewhere", 1000, 50, pid=1)
    tracer.add("kernel", "untimed", 1000, -1, pid=0)
    summary = of(tracer)
    assert [own.count for own in summary.kernels] == [120, 3]
    assert ["impossible times" in summary.notes[0], "2 devices" in summary.notes[1]] == [True, True]


# Other devices


def test_xpus_collectives_are_known_by_their_calls(of):
    spelling = {
        "cuda_runtime": "xpu_runtime", "cudaLaunchKernel": "urEnqueueKernelLaunch", BF16: "gen_kernel",
        "cudaDeviceSynchronize": "urQueueFinish", "nccl:all_reduce": "xccl:all_reduce",
        ALL_REDUCE: "Rt64_PCIE",
    }  # fmt: skip
    tracers = data_parallel(2, 3)
    for event in (event for own in tracers for event in own.events):
        event |= {key: spelling.get(event[key], event[key]) for key in ("cat", "name")}
    summary = of(*tracers)
    assert [(own.name, own.kind) for own in summary.kernels[:2]] == [
        ("gen_kernel", "matrix product"),
        ("Rt64_PCIE", "collective"),
    ]
    assert (summary.metadata.accelerator, round(summary.steps.exposed_comm_ms, 1)) == ("xpu", 6)


def test_gaudis_engines_run_side_by_side_and_have_no_launches(of):
    tracer = Tracer()
    for number in range(3):
        with tracer.span(f"ProfilerStep#{number}"), tracer.span("aten::mm", "cpu_op"):
            tracer.add("Runtime", "synLaunch", tracer.now, 5, pid=9, recipeId=1)
            tracer.add("Runtime", "STM_0 wait", tracer.now, 9000, pid=0, tid=3000)
            for engine in range(4):
                tracer.add("Kernel", "GEMM", tracer.now + 10, 9000, pid=0, tid=engine, device=0)
            tracer.now += 10_000
    summary = of(tracer)
    assert summary.device.idle_share == pytest.approx(2 / 29, abs=0.001)
    assert (summary.metadata.accelerator, summary.kernels[0].kind) == ("hpu", "matrix product")


def test_rocms_collectives_without_a_launch_are_matched_from_the_last(of):
    tracers = data_parallel(2, 3, runtime="hip")
    for own in tracers:
        kernels = [event for event in own.events if event["name"] == ALL_REDUCE]
        links = {event["args"]["correlation"] for event in kernels}
        without(
            own,
            lambda event, links=links: event["cat"] != "kernel" and event["args"].get("correlation") in links,
        )
        for event in kernels:
            event["name"] = "ncclDevKernel_Generic(ncclDevKernelArgsStorage<4096ul>)"
    summary = of(*tracers)
    assert {name: [row.count for row in rows.values()] for name, rows in summary.summary.items()} == {
        "all_reduce": [6]
    }


# Several ranks


def test_exposed_communication_is_given_by_group_and_a_wait_is_no_call(of):
    def traced(rank):
        def layer(own):
            own.collective(
                400, group=(str(1 + rank // 2), "mesh_tp"), ranks=[rank // 2 * 2, rank // 2 * 2 + 1]
            )

        def hidden(own):
            own.collective(
                150, group=(str(3 + rank % 2), "mesh_dp"), ranks=[rank % 2, rank % 2 + 2], blocks=False
            )

        return Tracer(rank, 4).train(before=hidden, after_layer=layer)

    summary = of(*map(traced, range(4)))
    rows = [(own.label, own.size, own.count, own.total_bytes // own.count) for own in summary.groups]
    assert rows == [("tp", 2, 240, 4 * 2**20), ("dp", 2, 12, 4 * 2**20)]
    assert [own.exposed_ms for own in summary.groups] == pytest.approx([96, 0], abs=0.2)
    assert summary.steps.exposed_comm_ms == pytest.approx(8, abs=0.02)
    assert (reasons(summary), summary.device.idle_share < 0.01) == ([("communication", None)], True)


@pytest.mark.parametrize("steps", [3, 12])
def test_the_late_rank_is_named(of, steps):
    summary = of(*data_parallel(4, steps, slow=[2]))
    assert (summary.stragglers.verdict, summary.stragglers.ranks) == ("straggler", (2,))
    assert summary.stragglers.lost_share == pytest.approx(6 / 20.1, abs=0.02)


@pytest.mark.parametrize("steps", [1, 2])
def test_too_few_steps_show_no_straggler(of, steps):
    summary = of(*data_parallel(4, steps, slow=[2]))
    assert (summary.stragglers.verdict, "too few steps" in summary.stragglers.message) == ("none", True)


def test_calls_are_matched_by_their_steps_when_one_trace_begins_later(tmp_path):
    tracers = data_parallel(2, 6, slow=[1])
    first = next(own for own in tracers[0].events if own["name"] == "ProfilerStep#11")["ts"]
    without(tracers[0], lambda own: own["ts"] < first and own["cat"] != "kernel")
    for own in tracers:
        own.save(tmp_path / f"rank{own.rank}.json")
    summary = report(tmp_path)
    assert (summary.problems, summary.stragglers.ranks) == ((), (1,))
    assert summary.stragglers.by_rank[1].caused_wait_ms == pytest.approx(5 * 6, abs=0.5)


def test_a_group_of_more_than_30_has_its_members_and_absent_ranks_are_named(of):
    summary = of(
        Tracer(5, 64).train(
            after=lambda own: own.collective(6000, group=("7", "undefined"), ranks=range(1, 64, 2))
        )
    )
    assert [(own.label, own.size) for own in summary.groups] == [("32 ranks, 2 apart", 32)]
    assert "There is no trace of ranks 0-4 and 6-63" in " ".join(summary.notes)
    assert (summary.stragglers.ranks, reasons(summary)) == ((), [("unknown", None)])


def test_traces_of_2023_name_no_group_and_give_the_size_by_the_label(of):
    tracers = data_parallel(2, 3)
    for event in (event for own in tracers for event in own.events if event["name"] == "record_param_comms"):
        event["args"] = {}
    assert [(own.label, own.count, own.total_bytes) for own in of(*tracers).groups] == [
        ("unnamed", 6, 24 * 2**20)
    ]


def test_the_newest_window_is_read_and_the_others_are_named(tmp_path):
    for rank in range(2):
        Tracer(rank, 2).train(first=5).save(tmp_path / "iteration_8" / f"rank{rank}_trace.json")
        later = Tracer(rank, 2)
        later.now += 10**6
        later.train(2, first=20).save(tmp_path / "iteration_22" / f"rank{rank}_trace.json")
    run = read_run(tmp_path)
    assert ([log.first_step for log in run.job.logs], run.faults) == ([20, 20], [])
    assert "iteration_8/rank1_trace.json" in run.remarks[0]


def test_traces_that_do_not_say_their_rank_have_it_in_their_names(tmp_path):
    for rank in range(3):
        Tracer().train().save(tmp_path / f"worker{rank}.1623143089861.pt.trace.json", 2021)
    assert [log.identity.rank for log in read_run(tmp_path).job.logs] == [0, 1, 2]


# Outputs


def test_a_kernels_name_stays_text_on_the_page_and_the_terminal(tmp_path, capsys):
    name = "</script><img src=x onerror=alert(1)>\x1b[2J"
    path = Tracer().train(kernel=name).save(tmp_path / "trace.json")
    assert (
        main(["report", str(path), "--html", str(tmp_path / "page.html"), "--perfetto", str(tmp_path / "p")])
        == 0
    )
    page = (tmp_path / "page.html").read_text()
    assert ["&lt;img src=x" in page, "<img src=x" in page] == [True, False]
    assert "\x1b" not in capsys.readouterr().out


def test_two_traces_are_compared(tmp_path, capsys):
    paths = [Tracer().train(12, device=own).save(tmp_path / f"{own}.json.gz") for own in (400, 200)]
    assert main(["compare", *map(str, paths), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["verdict"] == "faster"


# Parts


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<64, 128>>", "attention"),
        ("sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc", "convolution"),
        ("void at::native::elementwise_kernel<128, 4, direct_copy_kernel_cuda(TensorIteratorBase&)>", "copy"),
        ("void at::native::vectorized_elementwise_kernel<4, ConvertFunctor<float>>", "elementwise"),
        ("triton_poi_fused_addmm_convolution_gelu_3", "elementwise"),
        ("triton_tem_fused_mm_0", "matrix product"),
        ("aten::conv_transpose2d", "convolution"),
        ("aten::addmm", "matrix product"),
        ("void at::native::GammaBetaBackwardCUDAKernel<float>", "other"),
        ("ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t(ncclDevComm*)", "collective"),
    ],
)
def test_a_kernels_kind(name, kind):
    assert KINDS[kind_of(name)] == kind


def test_only_the_programs_own_frames_count():
    others = [
        "torch/optim/sgd.py(1): step",
        "inspect.py(2): f",
        "nn.Module: Linear_1",
        "<built-in function x>",
    ]
    others += ["/env/lib/python3.7/site-packages/any/x.py(3): f", "<string>(1): <module>"]
    assert set(map(users_frame, others)) == {""}
    assert users_frame("models/my net.py(7): forward") == "models/my net.py:7 in forward"


_SPANS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 12), st.integers(0, 1)), max_size=10)


@given(_SPANS)
def test_spans_agree_with_counting_every_moment(spans):
    rows = np.array([(begin, begin + length, 0, thread, 0, 0) for begin, length, thread in spans], EVENT)
    moments, track = np.arange(45), Track.of(rows)
    covers = (track.rows["begin"][:, None] <= moments) & (moments < track.rows["end"][:, None])
    assert (inside(union(track.spans), moments) == covers.any(axis=0)).all()
    own = covers & (track.rows["thread"] == 1)[:, None]
    latest = [max(np.flatnonzero(column), default=-1) for column in own.T]
    assert track.at(1, moments).tolist() == latest
