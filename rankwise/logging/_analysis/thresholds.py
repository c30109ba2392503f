"""Every threshold of the general rules. docs/method.md gives an overview. Shares are of the job's time."""

WARMUP_STEPS = 2  # DDP rebuilds its buckets in the second step
MIN_STEPS = 8  # with fewer, only a rank that is plainly slower than its peers is a finding
MIN_REPEATS = 3  # what happens less often may be chance

# What a finding must cost.
PEER_SHARE = 0.04  # a rank against its peers, which is the most exact comparison
FINDING_SHARE = 0.07
NOISE_SHARE = 0.15  # what a shared host also causes: jitter, waiting for a core, every rank slowing down
WORK_SHARE = 0.25  # code that every rank runs in every step and that computes, which may be the work itself
IDLE_SHARE = 0.12  # of the model's phases, if no call explains it; healthy jobs on an H200 had 5 to 9%
STEP_NS = 2e6  # in each step, where all ranks share the cause
TRANSFER_NS = 5e6  # the same for transfers, some of which are never hidden
LASTING_NS = 0.1e9  # in all, if it is there throughout
EPISODE_NS = 1e9  # in all, if it is there for a part of the run or happens once
ENOUGH_NS = 600e9  # an episode, however long the run

USUAL_IDLE = 0.05  # of a device's computing: it idles that long in a healthy job too
DEVIATIONS = 4.0  # standard deviations by which a difference must stand out from the noise
UNEQUAL_RATIO = 1.07  # of batches, their sizes or the stages' work, from which they count as different
LINK_RATIO = 1.5  # of one group's transfer time to that of the groups that do the same
MINOR_RATIO = 0.25  # a rank or a cause with under this part of the largest is not named
