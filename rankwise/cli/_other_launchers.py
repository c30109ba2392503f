"""What to tell a user who gives `rankwise run` a flag of torchrun's or DeepSpeed's that it lacks."""

_MEETING = "The ranks always meet at --master_addr and --master_port."
_ALL_OUTPUT = "To read the ranks apart, use --prefix_output or --enable_each_rank_log DIR."
_FIXED_SIZE = "A job keeps its size, and --max_restarts N starts it again after a failure."

# Each flag's counterpart, if it has one, and what else the user needs to know.
_FLAGS: dict[str, dict[str, tuple[str, str]]] = {
    "torchrun": {
        "--nproc_per_node": ("--num_gpus", "Without it, each device gets a rank."),
        "--nnodes": ("--num_nodes", "Add --no_ssh if you run the command on every host."),
        "--rdzv_endpoint": ("--master_addr and --master_port", ""),
        "--local_addr": ("--master_addr", ""),
        "-m": ("--module", ""),
        "-r --redirects": ("--enable_each_rank_log", ""),
        "-t": ("--tee with --enable_each_rank_log", ""),
        "--log_line_prefix_template": ("--prefix_output", ""),
        "--numa_binding": ("--bind_cores_to_rank", ""),
        "--shutdown_timeout": ("--grace_period", ""),
        "--standalone": ("", "Leave it out: a job on one host gets a free port by itself."),
        "--rdzv_backend --rdzv_id --rdzv_conf": ("", _MEETING),
        "--local_ranks_filter --duplicate_stdout_filters --duplicate_stderr_filters": ("", _ALL_OUTPUT),
        "--monitor_interval": ("", "Leave it out: a rank's exit is noticed at once."),
        "--exit_barrier_timeout": ("", "Leave it out: the launcher waits until the ranks have ended."),
        "--start_method --run_path": ("", "Each rank is a new Python process."),
        "--signals_to_handle": ("", "SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1 and SIGUSR2 are passed on."),
        "--virtual_local_rank": ("", "Each rank sees the devices of all its host's ranks."),
        "--role --logs_specs --event_log_handler --print_completion": ("", ""),
    },
    "torch.distributed.launch": {"--use_env": ("--no_local_rank", "")},
    "DeepSpeed": {
        "--elastic_training --min_elastic_nodes --max_elastic_nodes": ("", _FIXED_SIZE),
        "--autotuning": ("", "Tune with `deepspeed`, then run the result here."),
    },
}


def _advice(owner: str, counterpart: str, more: str) -> str:
    ours = f". Did you mean {counterpart}?" if counterpart else ", and has no counterpart here."
    return f"is {owner}'s own flag{ours} {more}".rstrip()


ADVICE = {
    name: _advice(owner, *details)
    for owner, flags in _FLAGS.items()
    for names, details in flags.items()
    for name in names.split()
}
"""By the flag's name, spelt with underscores: the rest of a sentence that begins with that name."""
