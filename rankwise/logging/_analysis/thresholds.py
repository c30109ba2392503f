"""Every threshold of the analysis. docs/diagnosing.md explains them, and benchmarks/stragglers.py tests them.

A share is a share of the job's time, and a name that ends in `_NS` is in nanoseconds.
"""

# Warmup is left out of every figure. DDP rebuilds its buckets in the second step.
WARMUP_STEPS = 2
WARMUP_MAX_SHARE = 0.1  # of the steps, so that a short run keeps most of them
WARMUP_CALL_SHARE = 0.05  # where steps are not known
WARMUP_MAX_CALLS = 200

# Ranks are compared over intervals, which are steps where those are known.
MIN_INTERVALS = 3
STEP_REGULARITY = 0.8  # a call marks the step if this share of its repeats come at one distance
CYCLE_SHARE = 0.1  # times between equal calls that differ by this much may form a cycle, which is the step

# A rank is a straggler if its extra compute time passes all of these.
P_VALUE = 0.03  # for the whole job: the most often that noise may single out one of its ranks
STEADY_SHARE = 0.04  # for a rank that is always a little slow
OCCASIONAL_SHARE = 0.02  # for a rank whose late steps stand out from the noise
STAGE_SHARE = 0.25  # for a pipeline stage, whose work may differ from its neighbours' by design
MAX_JITTER_SHARE = 0.08  # it must exceed its peers' jitter, but this much is always enough
MIN_TOTAL_NS = 100e6
MIN_DELAY_NS = 0.5e6  # the typical delay to others
RECOVERED_RATIO = 0.25  # a rank whose excess falls to this part of its average has recovered
MINOR_RATIO = 1 / 3  # a rank with under this part of the worst rank's excess is not named
UNSEEN_MINOR_RATIO = 2 / 3  # the same, for a rank that never arrives last

# A late step stands out if the delay passes all of these.
LARGE_DELAY_NS = 5e6
LARGE_DELAY_SHARE = 0.06
LARGE_DELAY_OVER_NOISE = 3

# A run that is too short for the p-value needs a rank that is plainly late, often, and nearly alone.
SHORT_RUN_DELAY_SHARE = 0.15
SHORT_RUN_DELAY_NS = 10e6
SHORT_RUN_LATE_STEPS = 0.2  # the share of the steps
SHORT_RUN_OVER_PEERS = 5  # times as many late steps as all of its peers together

# Lateness that rotates is imbalance.
IMBALANCE_SHARE = 0.10  # for the verdict; a finding needs `FINDING_SHARE`
IMBALANCE_MIN_STEPS = 5
IMBALANCE_MAX_TURNS = 0.8  # the most that one rank may have of the late steps, or of their time

# A change point needs this many intervals on each side.
CHANGE_MIN_INTERVALS = 5

GC_MAJORITY = 0.5  # garbage collection is named when it explains this much of a delay
NEAR_TIE_RATIO = 0.1  # a wait under this part of the typical one says nothing of who was last

# Findings. A cause is reported if it costs this share of the time, and this much in each step.
FINDING_SHARE = 0.07
FINDING_NS = 2e6
MIN_STEPS = 8  # with fewer, the absence of a finding says nothing
MINOR_CAUSE_RATIO = 0.25  # a cause with under this part of a slow rank's excess is not named
STAGE_RATIO = 1.08  # of a heavy stage's compute time to the typical stage's
STAGE_COST_SHARE = 0.04
BATCHES_RATIO = 1.07  # of one rank's batches to its peers'
COMMUNICATION_NS = 5e6  # of exposed transfer in each step: some is never hidden
STEADY_TRANSFER_RATIO = 3  # a transfer counts up to this many times the lower quartile of its like
STEADY_CODE_SHARE = 0.2  # for a line that all ranks run in every step, which may be the work itself
ALL_CPU_SHARE = 0.25  # for all ranks waiting for cores
LINK_RATIO = 1.5  # of one group's transfer time to that of the groups that do the same
LINK_COST_SHARE = 0.03
UNSAMPLED_FORWARD_SHARE = 0.9  # without samples, extra compute time that is this much forward has no cause
DEVICE_PAUSE_RATIO = 1.5  # on a device, a pause of the host's counts if it is within this factor of the delay
LONG_STOP_RATIO = 2  # an interval this many times as long as usual holds a stop, which is another finding
WORSE_SPELL_RATIO = 2  # so is a spell before the window in which a slow rank was this many times as late
COARSE_HISTORY_RATIO = 1.5  # intervals that hold this many times a finding's span would dilute its delay

# In the history, a rank is late in an interval by this share of it and this many times its peers' noise.
EPISODE_LATE_SHARE = 0.07
EPISODE_OVER_NOISE = 4
EPISODE_COST_SHARE = 0.04  # of the whole run
EPISODE_SPELL_SHARE = 0.75  # a spell is named if it holds this much of the rank's cost
EPISODE_MIN_NS = 1e9
EPISODE_ENOUGH_NS = 600e9  # however long the run
LONG_INTERVAL_NS = 600e9  # one such interval is evidence, though a slow hour may fill only a part of it
LONG_INTERVAL_RATIO = 1.05
CHANGE_RATIO = 1.2  # of the step time of all ranks, after a change point to before it
