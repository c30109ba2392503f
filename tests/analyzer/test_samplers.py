"""The batch samplers, against what the lengths themselves say."""

import base64
import collections
import copy
import itertools
import json
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from rankwise.analyzer import CurriculumSampler, DataAnalyzer, LengthBucketSampler
from rankwise.analyzer._samplers.shuffle import permute
from support.analyzer import metrics, same, unflushed

LENGTHS = np.random.default_rng(0).lognormal(4, 1, 3001).clip(1, 1024).astype(int)
RARITY = np.random.default_rng(1).random(len(LENGTHS))
LINEAR = {
    "difficulty_type": "value",
    "min_difficulty": 16,
    "max_difficulty": 1024,
    "schedule_config": {"total_curriculum_step": 200, "difficulty_step": 8},
}


def analyze(folder, ids=None, **columns):
    for name, values in columns.items():
        options = {"batch_size": 4096, "save_path": folder, "sample_indices": ids}
        with unflushed():
            DataAnalyzer(np.asarray(values), **options, **metrics(**{name: same})).run_map_reduce()
    return folder


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return analyze(tmp_path_factory.mktemp("index"), length=LENGTHS, rarity=RARITY)


@pytest.fixture(params=["size", "tokens", "curriculum"])
def make(request, index):
    kind, options = {
        "size": (LengthBucketSampler, {"batch_size": 100}),
        "tokens": (LengthBucketSampler, {"max_tokens": 16384}),
        "curriculum": (CurriculumSampler, {"batch_size": 50, "gradient_accumulation_steps": 2, **LINEAR}),
    }[request.param]
    return lambda **more: kind(index, "length", **options | more)


def steps_of(make, ranks, epoch=0):
    """For each step, every rank's batch."""
    samplers = [make(rank=rank, num_replicas=ranks) for rank in range(ranks)]
    for sampler in samplers:
        sampler.set_epoch(epoch)
    steps = list(zip(*samplers, strict=True))
    assert {len(sampler) for sampler in samplers} == {len(steps)}
    return steps


def flat(steps):
    return [sample for step in steps for batch in step for sample in batch]


def test_a_shuffle_has_every_number_once_and_favours_no_place():
    for size in (*range(1, 40), 1000, 4097):
        assert sorted(permute(np.arange(size), size, key=size)) == list(range(size))
    firsts = permute(np.zeros(7000, int), 7, key=1, stream=np.arange(7000))
    assert np.abs(np.bincount(firsts) - 1000).max() < 120


@pytest.mark.parametrize("seed", range(30))
def test_length_buckets_give_every_sample_once_and_every_rank_a_batch_within_the_limits(tmp_path, seed):
    chance = np.random.default_rng(seed)
    lengths = chance.integers(0, chance.choice([1, 3, 50]) + 1, chance.integers(1, 150))
    ranks, size, tokens = (int(chance.integers(*span)) for span in ((1, 6), (1, 7), (50, 200)))
    size, tokens = [(size, None), (None, tokens), (size, tokens)][seed % 3]
    analyze(tmp_path, n=lengths)
    for epoch in range(2):
        steps = steps_of(
            lambda **shard: LengthBucketSampler(tmp_path, "n", size, max_tokens=tokens, **shard), ranks, epoch
        )
        assert set(flat(steps)) == set(range(len(lengths)))
        repeats = len(flat(steps)) - len(lengths)
        assert repeats < ranks
        if (size or 2) > 1 and len(lengths) >= ranks and (tokens or 100) >= 100:
            assert repeats == 0
        for batch in itertools.chain(*steps):
            assert 1 <= len(batch) <= (size or len(batch))
            assert tokens is None or len(batch) * lengths[batch].max() <= tokens
        if tokens is None:
            assert {len(batch) for step in steps[:-2] for batch in step} <= {size}


@pytest.mark.parametrize("options", [{"batch_size": 8}, {"max_tokens": 1024}])
def test_length_buckets_even_out_the_ranks_work_and_pad_little(index, options):
    steps = steps_of(lambda **shard: LengthBucketSampler(index, "length", **options, **shard), 4)
    work = np.array([[len(batch) * LENGTHS[batch].max() for batch in step] for step in steps])
    assert work.max(axis=1).sum() * 4 < 1.15 * LENGTHS.sum()
    assert work.max(axis=1).sum() < 1.05 * work.mean(axis=1).sum()
    longest = [LENGTHS[step[0]].max() for step in steps]
    assert abs(np.corrcoef(longest, range(len(steps)))[0, 1]) < 0.3
    assert "batch_size" in options or work.mean() > 0.85 * 1024


def test_length_buckets_put_other_samples_together_in_each_epoch(index):
    sampler = LengthBucketSampler(index, "length", max_tokens=1024)
    first, second = ({frozenset(batch) for batch in sampler if len(batch) > 4} for _ in range(2))
    assert len(first & second) < 0.05 * len(first)


def test_drop_last_drops_other_samples_in_each_epoch(index):
    dropped = []
    for epoch in range(4):
        steps = steps_of(lambda **s: LengthBucketSampler(index, "length", 8, drop_last=True, **s), 3, epoch)
        assert {len(batch) for step in steps for batch in step} == {8}
        [missing] = set(range(3001)) - set(flat(steps))
        dropped.append(LENGTHS[missing])
    assert len(set(dropped)) == 4


def test_lengths_may_be_floats_and_samples_come_by_id(tmp_path):
    seconds, ids = RARITY[:200] * 30, np.arange(200) * 7 + 5
    analyze(tmp_path, ids, seconds=seconds)
    batches = list(LengthBucketSampler(tmp_path, "seconds", max_tokens=100))
    assert sorted(itertools.chain(*batches)) == ids.tolist()
    assert max(len(batch) * seconds[(np.array(batch) - 5) // 7].max() for batch in batches) <= 100


def test_the_batches_follow_from_the_seed_and_the_epoch(make):
    sampler = make()
    first, second = list(sampler), list(sampler)
    assert first == list(make()) != list(make(seed=1))
    assert first != second
    sampler.set_epoch(0)
    assert next(iter(sampler)) == first[0]
    assert list(sampler) == first
    assert list(pickle.loads(pickle.dumps(sampler))) == second


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}])
def test_a_checkpoint_holds_the_last_batch_that_the_loader_delivered(make, options):
    sampler, states, batches = make(), [], []
    loader = DataLoader(range(3001), batch_sampler=sampler, collate_fn=list, **options)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for batch in loader:
            batches.append(batch)
            states.append(json.dumps(sampler.state_dict()))
    for done in (1, len(sampler) - 1, len(sampler), len(sampler) + 5, len(batches)):
        resumed, rest = make(), []
        resumed.load_state_dict(json.loads(states[done - 1]))
        for epoch in range(resumed.epoch, 2):
            resumed.set_epoch(epoch)
            rest += resumed
        assert rest == batches[done:]


def test_a_run_resumes_twice_in_one_epoch_and_from_another_ranks_state(make):
    expected, seen, state = list(make(rank=1, num_replicas=2)), [], make(rank=0, num_replicas=2).state_dict()
    for count in (2, 3, None):
        sampler = make(rank=1, num_replicas=2)
        sampler.load_state_dict(state)
        loader = DataLoader(range(3001), batch_sampler=sampler, collate_fn=list, num_workers=1)
        seen += itertools.islice(loader, count)
        state = sampler.state_dict()
    assert seen == expected


def test_a_position_that_cannot_be_known_is_asked_for(index):
    sampler = LengthBucketSampler(index, "length", 8)
    next(iter(DataLoader(range(3001), batch_sampler=(batch for batch in sampler), num_workers=1)))
    with pytest.raises(RuntimeError, match=r"state_dict\(batches=N\)"):
        sampler.state_dict()
    assert sampler.state_dict(batches=1)["batches"] == 1


def test_the_state_of_another_sampler_is_refused(index, make):
    state = make().state_dict()
    for other, complaint in ((make(seed=1), "seed=0"), (make(rank=0, num_replicas=2), "num_replicas=1")):
        with pytest.raises(ValueError, match=f"saved with {complaint}"):
            other.load_state_dict(state)
    with pytest.raises(ValueError, match="not what state_dict"):
        make().load_state_dict({"consumed_samples": 8})
    with pytest.raises(ValueError, match="index_checksum"):
        LengthBucketSampler(index, "rarity", 4).load_state_dict(
            LengthBucketSampler(index, "length", 4).state_dict()
        )


def test_the_ranks_of_a_job_or_of_a_group_share_the_batches(ranks, index):
    def draw():
        own = [torch.distributed.new_group([rank]) for rank in range(2)][torch.distributed.get_rank()]
        return [list(LengthBucketSampler(index, "length", 64, group=group)) for group in (None, own)]

    (first, first_alone), (second, second_alone) = ranks(2).run(draw)
    assert sorted(flat([first, second])) == list(range(3001))
    assert first_alone == second_alone == list(LengthBucketSampler(index, "length", 64))


def test_a_job_that_has_not_started_does_not_pass_for_one_rank(make, monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RuntimeError, match="no process group yet"):
        make()


def test_a_curriculum_draws_evenly_from_what_each_step_admits(index):
    def make(**shard):
        return CurriculumSampler(index, "length", 4, gradient_accumulation_steps=2, **LINEAR, **shard)

    batches = steps_of(make, 3) + steps_of(make, 3, epoch=1)
    steps = [flat(batches[at : at + 2]) for at in range(0, len(batches), 2)]
    places = []
    for number, samples in enumerate(steps, 1):
        limit = min(1024, (16 + 1008 * number // 200) // 8 * 8)
        assert len(set(samples)) == 24
        assert LENGTHS[samples].max() <= limit
        admitted = np.sort(LENGTHS[limit >= LENGTHS])
        places += list(np.searchsorted(admitted, LENGTHS[samples]) / len(admitted))
    assert np.abs(np.histogram(places, 4, (0, 1))[0] / len(places) - 0.25).max() < 0.02
    easiest = collections.Counter(sample for sample in flat(batches) if LENGTHS[sample] <= 16)
    assert len(easiest) == (LENGTHS <= 16).sum()
    assert max(easiest.values()) - min(easiest.values()) <= 1
    assert len(set(flat(steps_of(make, 3, epoch=2)))) == 3000  # the schedule has ended


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"schedule_config": {"total_curriculum_step": 4, "difficulty_step": 8}}, [32, 48, 72, 96, 100]),
        (
            {
                "schedule_type": "fixed_root",
                "schedule_config": {"total_curriculum_step": 4, "root_degree": 2},
            },
            [55, 73, 87, 100, 100],
        ),
        (
            {
                "schedule_type": "fixed_discrete",
                "schedule_config": {"difficulty": [10, 30, 100], "max_step": [1, 3]},
            },
            [10, 30, 30, 100, 100],
        ),
        ({"schedule_type": "custom", "custom_schedule": lambda step: 25 * step}, [25, 50, 75, 100, 100]),
    ],
)
def test_each_schedule_admits_its_percentile(index, schedule, expected):
    options = {"difficulty_type": "percentile", "min_difficulty": 10, "max_difficulty": 100}
    sampler = CurriculumSampler(index, "rarity", 600, **options, **schedule)
    assert [sampler.difficulties(step)["rarity"] for step in range(1, 6)] == expected
    percentiles = (RARITY.argsort().argsort() + 1) / 3001 * 100
    assert [np.ceil(percentiles[batch].max()) for batch in sampler] == expected


def test_a_float_metric_rises_in_fractions(index):
    schedule = {"total_curriculum_step": 5, "difficulty_step": 0.1}
    options = {"difficulty_type": "value", "min_difficulty": 0.2, "max_difficulty": 0.7}
    sampler = CurriculumSampler(index, "rarity", 500, **options, schedule_config=schedule)
    assert [np.ceil(RARITY[batch].max() * 10) for batch in sampler] == [3, 4, 5, 6, 7, 7]


@pytest.fixture
def config(index):
    def metric(name, **settings):
        paths = {
            f"{kind}_path": f"{index}/{name}/{name}_{kind}" for kind in ("index_to_sample", "index_to_metric")
        }
        return paths | {"clustering_type": "schedule_based", "schedule_type": "fixed_linear"} | settings

    by_percentile = LINEAR | {"difficulty_type": "percentile", "min_difficulty": 24, "max_difficulty": 100}
    both = {"length": metric("length", **LINEAR), "rarity": metric("rarity", **by_percentile)}
    learning = {"enabled": True, "data_cluster_path": "unused", "curriculum_metrics": copy.deepcopy(both)}
    sampling = {"enabled": True, "num_epochs": 3, "curriculum_learning": learning}
    efficiency = {"enabled": True, "seed": 7, "data_sampling": sampling}
    return {"train_batch_size": 24, "train_micro_batch_size_per_gpu": 4, "data_efficiency": efficiency}


def learning_of(config):
    return config["data_efficiency"]["data_sampling"]["curriculum_learning"]


def test_a_config_gives_the_batches_of_its_settings_in_every_form(index, config, tmp_path):
    learning_of(config)["curriculum_metrics"]["rarity"] |= {
        "clustering_type": "single_cluster",
        "index_to_sample_path": "dummy",
    }
    shard = {"rank": 1, "num_replicas": 3}
    expected = CurriculumSampler(index, "length", 4, gradient_accumulation_steps=2, seed=7, **LINEAR, **shard)
    expected = list(expected)
    (tmp_path / "ds.json").write_text(f"// a comment\n{json.dumps(config, indent=1)}", "utf-16")
    for form in (config, tmp_path / "ds.json", base64.urlsafe_b64encode(json.dumps(config).encode())):
        assert list(CurriculumSampler.from_config(form, **shard)) == expected
    config |= {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"}
    sampler = CurriculumSampler.from_config(config, batch_size=4, gradient_accumulation_steps=2, **shard)
    assert (list(sampler), sampler.difficulties(100)) == (expected, {"length": 520, "rarity": 56})


def test_a_sample_must_be_easy_enough_by_every_metric(config):
    sampler = CurriculumSampler.from_config(config | {"train_micro_batch_size_per_gpu": 24})
    percentiles = (RARITY.argsort().argsort() + 1) / 3001 * 100
    for step, batch in enumerate([*sampler, *sampler], 1):
        limits = sampler.difficulties(step)
        assert LENGTHS[batch].max() <= limits["length"]
        assert percentiles[batch].max() <= limits["rarity"]
    assert len(set(itertools.chain(*sampler))) == 3000


def test_metrics_that_select_nothing_admit_every_sample_from_the_start(config):
    for metric in learning_of(config)["curriculum_metrics"].values():
        metric["clustering_type"] = "single_cluster"
    assert len(set(itertools.chain(*CurriculumSampler.from_config(config)))) == 3000


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"min_dificulty": 1}, "metric 'length': 'min_dificulty' is not a setting. Did you mean 'min_diff"),
        ({"min_difficulty": None}, "lacks min_difficulty"),
        ({"min_difficulty": "1,5"}, "min_difficulty is '1,5'; expected a number"),
        ({"min_difficulty": 2000}, "2000 is above max_difficulty"),
        ({"min_difficulty": -80}, "admits no sample. The lowest value is 1"),
        ({"difficulty_type": "rank"}, "expected 'value' or 'percentile'"),
        ({"schedule_type": "fixed_root"}, "needs root_degree"),
        ({"schedule_type": "custom"}, "Pass a function of the step"),
        ({"schedule_config": {"total_curriculum_step": 0}}, "total_curriculum_step is 0"),
        (
            {
                "schedule_type": "fixed_discrete",
                "schedule_config": {"difficulty": [8, 16], "max_step": [1, 2]},
            },
            "one fewer",
        ),
        ({"index_to_metric_path": None}, "index_to_metric_path is missing"),
        ({"index_to_sample_path": "absent"}, "there is no /.*absent.idx"),
    ],
)
def test_a_bad_metric_in_a_config_is_named(config, change, complaint):
    learning_of(config)["curriculum_metrics"]["length"] |= change
    with pytest.raises((ValueError, FileNotFoundError), match=complaint):
        CurriculumSampler.from_config(config)


def test_a_config_that_cannot_be_followed_is_refused(config):
    def refused(given, complaint, **options):
        with pytest.raises(ValueError, match=complaint):
            list(CurriculumSampler.from_config(given, **options))

    refused({"curriculum_learning": {}}, "A curriculum goes in data_efficiency.data_sampling")
    refused(config, "train_batch_size is 24, but .* make 20", rank=0, num_replicas=5)
    refused(config | {"train_micro_batch_size_per_gpu": "auto"}, '"auto". Pass batch_size')
    length = learning_of(config)["curriculum_metrics"]["length"]
    length["schedule_type"] = "custom"
    refused(config, "falls at step 3", custom_schedule={"length": lambda step: 500 if step < 3 else 50})
    length["index_to_sample_path"] += "_percentile_merged"
    refused(config, "not the merged file", custom_schedule={"length": float})
    learning_of(config)["enabled"] = False
    refused(config, '"enabled": true')


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "Give batch_size, max_tokens or both"),
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"max_tokens": 1000}, r"has a length of 1,024 \(\d+ in all are too long"),
        ({"batch_size": 4000, "drop_last": True}, "do not fill one step"),
        ({"batch_size": 4, "rank": 1}, "both rank and num_replicas"),
        ({"batch_size": 4, "rank": 2, "num_replicas": 2}, "from 0 to 1"),
        ({"batch_size": 4, "metric_name": "lenght"}, "Did you mean 'length'"),
    ],
)
def test_bad_arguments_are_named(index, options, complaint):
    with pytest.raises((ValueError, FileNotFoundError), match=complaint):
        LengthBucketSampler(index, **{"metric_name": "length"} | options)
