#!/bin/bash
# Runs a command on every task, cancels it if it hangs, and names the hosts to leave out next time:
#
#     sbatch --nodes=4 --ntasks-per-node=8 cancel_if_hung.sbatch python train.py
#
# The working folder must be on a file system that all the hosts share.
export RANKWISE_LOG_DIR=$PWD/logs/$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}
news=$RANKWISE_LOG_DIR.jsonl
mkdir -p "$RANKWISE_LOG_DIR"

srun --kill-on-bad-exit "$@" &
job=$!

# STUCK_AFTER is for how long a rank may show no progress at all, as in one request to a server.
rankwise watch "$RANKWISE_LOG_DIR" --fail-on problem --stuck-after "${STUCK_AFTER:-300}" --json >"$news" &
watch=$!

# Unless the watch ends first, and for a problem, the job runs to its own end.
wait -n
if kill "$watch" 2>/dev/null || { wait "$watch"; (($? != 3)); }; then
    wait "$job"
    exit
fi

tail -n 1 "$news" | python3 -c '
import json, sys
summary = json.load(sys.stdin)
host_of = {entry["rank"]: entry["host"] for entry in (summary["stragglers"] or {}).get("by_rank", [])}
for problem in summary["problems"]:
    print(problem["message"])
    # The other kinds, such as a mismatch or a deadlock, are faults of the program.
    hosts = {host_of[rank] for rank in problem["ranks"] if rank in host_of}
    if problem["kind"] in ("missing", "device") and hosts:
        print("If the host is at fault, submit again with --exclude=" + ",".join(sorted(hosts)))
'
kill "$job"
wait "$job"
exit 3
