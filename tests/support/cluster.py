"""A login node and two hosts, made of namespaces that have no way out, with real servers on them."""

import contextlib
import os
import shutil
import subprocess

import psutil
import pytest

from support.launcher import wait_until

ADDRESSES = {"head": "10.77.0.1", "alpha": "10.77.0.2", "beta": "10.77.0.3"}
HOSTS = ("alpha", "beta")
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"

_SSHD = """
Port 22
Port 2222
HostKey {folder}/key
AuthorizedKeysFile {folder}/key.pub
StrictModes no
UsePAM no
PidFile none
SetEnv HOME={folder}
"""
_SSH = """
IdentityFile {folder}/key
StrictHostKeyChecking no
UserKnownHostsFile /dev/null
KexAlgorithms curve25519-sha256
LogLevel error
Host first
    HostName alpha
Host second
    HostName beta
"""
_SLURM = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run/slurm-%n
SlurmdPidFile=/run/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
NodeName=alpha,beta CPUs=8
PartitionName=all Nodes=ALL Default=YES OverSubscribe=FORCE State=UP
"""


def need(*programs):
    for program in programs:
        if shutil.which(program, path=_PATH) is None:
            pytest.skip(f"{program} is not installed: run .ci/launchers.sh")


class Cluster:
    """The hosts share the machine's files, but have their own /run, /etc/hosts and ssh configuration."""

    def __init__(self, folder):
        need("ip", "unshare", "nsenter", "ssh", "sshd")
        probe = subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True)
        if probe.returncode:
            pytest.skip("making network namespaces needs root")
        self.folder, self._holders, self._servers, self._has_slurm = folder, {}, [], False

    def start(self):
        folder = self.folder
        names = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        (folder / "sshd_config").write_text(_SSHD.format(folder=folder))
        (folder / "ssh_config").write_text(_SSH.format(folder=folder))
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
        self._hold("head", ["unshare", "--mount", "--net", "--uts"])
        self.on(
            "head",
            f"mount -t tmpfs -o mode=755 none /run; mkdir /run/sshd; mount --bind {folder}/hosts /etc/hosts; "
            f"mount --bind {folder}/ssh_config /etc/ssh/ssh_config; ip link add eth0 type bridge",
        )
        for host in HOSTS:
            self._hold(host, [*self.enter("head"), "unshare", "--net", "--uts"])
            peer = f"peer name eth0 netns {self._holders[host].pid}"
            self.on("head", f"ip link add {host} type veth {peer}; ip link set {host} master eth0 up")
        for host, address in ADDRESSES.items():
            up = "ip link set lo up; ip link set eth0 up"
            self.on(host, f"hostname {host}; ip address add {address}/24 dev eth0; {up}")
        for host in HOSTS:
            self._serve(host, "sshd", "-D", "-e", "-f", folder / "sshd_config")
        for host in HOSTS:
            wait_until(lambda host=host: self._succeeds(f"ssh {host} true"), f"sshd on {host}")

    def slurm(self):
        """Start munge and Slurm on first use, and return the variables that their commands need."""
        need("munged", "slurmctld", "slurmd", "srun")
        config = self.folder / "slurm.conf"
        if not self._has_slurm:
            self._has_slurm = True
            config.write_text(_SLURM)
            self.on("head", "mkdir /run/munge /run/slurm-state; umask 077; head -c 64 /dev/urandom >/run/key")
            files = ["--key-file=/run/key", "--seed-file=/run/seed", "--log-file=/run/munge.log"]
            self._serve("head", "munged", "--foreground", "--force", *files)
            wait_until(lambda: self._succeeds("munge -n"), "munge")
            self._serve("head", "slurmctld", "-D", "-f", config)
            wait_until(lambda: self._succeeds("ss -ltn | grep :6817"), "slurmctld")
            for host in HOSTS:
                self._serve(host, "slurmd", "-D", "-N", host, "-f", config)
            idle = f"SLURM_CONF={config} sinfo -h -o '%D %t' | grep -x '2 idle'"
            wait_until(lambda: self._succeeds(idle), f"Slurm's nodes (logs in {self.folder})")
        return {"SLURM_CONF": str(config)}

    def enter(self, host):
        """The words that run a command on that host, as the same process."""
        return [shutil.which("nsenter"), f"--target={self._holders[host].pid}", "--mount", "--net", "--uts"]

    def on(self, host, script, check=True):
        command = [*self.enter(host), "sh", "-ec", script]
        done = subprocess.run(command, env={"PATH": _PATH}, stdin=subprocess.DEVNULL, capture_output=True)
        assert not (check and done.returncode), done.stderr
        return done

    def _succeeds(self, script):
        return self.on("head", script, check=False).returncode == 0

    def _hold(self, host, unshare):
        """A process that keeps the host's namespaces alive until its input closes."""
        command = [*unshare, "sh", "-c", "echo; exec cat"]
        self._holders[host] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holders[host].stdout.readline() == b"\n"

    def _serve(self, host, program, *arguments):
        command = [*self.enter(host), shutil.which(program, path=_PATH), *arguments]
        with open(self.folder / f"{program}-{host}.log", "w") as log:
            server = subprocess.Popen(
                command, env={"PATH": _PATH}, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._servers.append(server)

    def close(self):
        """End the servers, and the sessions that they started in our namespaces."""
        ours = {
            os.readlink(f"/proc/{holder.pid}/ns/net")
            for holder in self._holders.values()
            if holder.poll() is None
        }
        ours.discard(os.readlink("/proc/self/ns/net"))
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/net") in ours:
                    process.kill()
        for process in (*self._servers, *self._holders.values()):
            with process:
                process.kill()
