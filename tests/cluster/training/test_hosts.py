"""A real Slurm and a real network partition, in network namespaces that reach only each other."""

import os
import socket
import subprocess
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from greyreid.cluster.exit_codes import LOST_RANK
from tests.support import (
    BIN_DIRECTORY,
    ROOT,
    assert_same_weights,
    make_train_arguments,
    read_metric,
    start_process,
    wait_until,
)

pytestmark = pytest.mark.hosts

STEPS = 200
SETTINGS = [f"train.steps={STEPS}", "train.log_every=10", "train.checkpoint_every=40"]
ADDRESSES = ("192.0.2.1", "192.0.2.2")

SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge,cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
GresTypes=gpu
KillOnBadExit=1
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=localhost Default=YES
"""


def run_ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


def wrap_in_namespace(host, *command):
    return ["nsenter", f"--net=/run/netns/{host}", *command]  # `ip netns exec` would hide cgroups


@pytest.fixture(scope="module")
def hosts():
    """The names of two network namespaces, connected by a veth pair named `wire`."""
    first, second = names = [f"greyreid-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    with ExitStack() as cleanup:
        for name in names:
            run_ip(f"netns add {name}")
            cleanup.callback(run_ip, f"netns delete {name}")
        run_ip(f"-n {first} link add wire type veth peer name wire netns {second}")
        for name, address in zip(names, ADDRESSES, strict=True):
            run_ip(f"-n {name} address add {address}/24 dev wire")
            run_ip(f"-n {name} link set wire up")
            run_ip(f"-n {name} link set lo up")
        yield names


def start_ranks(stack, hosts, data, run_directory):
    command = [
        "greyreid",
        *make_train_arguments(data, run_directory, *SETTINGS, "cluster.timeout=15"),
    ]
    variables = {"WORLD_SIZE": 2, "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": 29500}
    variables |= {"GLOO_SOCKET_IFNAME": "wire", "CUDA_VISIBLE_DEVICES": ""}
    return [
        stack.enter_context(
            start_process(
                wrap_in_namespace(host, *command),
                f"{run_directory}-{rank}.log",
                RANK=rank,
                **variables,
            )
        )
        for rank, host in enumerate(hosts)
    ]


def train_to_completion(hosts, data, run_directory):
    with ExitStack() as stack:
        assert [rank.wait(300) for rank in start_ranks(stack, hosts, data, run_directory)] == [0, 0]


@pytest.fixture(scope="module")
def two_host_run(hosts, synthetic_dataset, tmp_path_factory):
    train_to_completion(
        hosts, synthetic_dataset, run_directory := tmp_path_factory.mktemp("hosts") / "run"
    )
    return run_directory


def test_network_partition_ends_both_ranks_and_the_run_resumes(
    hosts, synthetic_dataset, two_host_run, tmp_path
):
    with ExitStack() as stack:
        ranks = start_ranks(stack, hosts, synthetic_dataset, run_directory := tmp_path / "run")
        wait_until(lambda: 50 in read_metric(run_directory))
        run_ip(f"-n {hosts[1]} link set wire down")
        stack.callback(run_ip, f"-n {hosts[1]} link set wire up")
        assert [rank.wait(60) for rank in ranks] == [LOST_RANK, LOST_RANK]
    train_to_completion(hosts, synthetic_dataset, run_directory)
    assert_same_weights(run_directory, two_host_run)
    assert read_metric(run_directory) == read_metric(two_host_run)


@pytest.fixture
def slurm(hosts, tmp_path):
    """A function that runs a command against a one-node Slurm cluster, and returns its output."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        config_path, key_path = directory / "slurm.conf", directory / "key"
        config_path.write_text(
            SLURM_CONF.format(directory=directory, host=socket.gethostname().split(".")[0])
        )
        key_path.touch(0o600)
        key_path.write_bytes(os.urandom(128))

        def start_daemon(*command):
            log = tmp_path / f"{command[0]}.log"
            stack.enter_context(
                start_process(wrap_in_namespace(hosts[0], *command), log, SLURM_CONF=config_path)
            )

        def run_slurm_command(*command):
            env = os.environ | {
                "PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}",
                "SLURM_CONF": str(config_path),
            }
            env |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
            arguments = list(map(str, wrap_in_namespace(hosts[0], *command)))
            return subprocess.check_output(arguments, env=env, cwd=tmp_path, text=True)

        files = {"socket": "munge", "key-file": key_path, "pid-file": "pid", "seed-file": "seed"}
        start_daemon(
            "munged",
            "--foreground",
            "--force",
            *(f"--{o}={directory / n}" for o, n in files.items()),
        )
        wait_until((directory / "munge").exists)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D", "-N", "localhost")
        wait_until(lambda: "idle\n" in run_slurm_command("sinfo", "--format=%T"), 60)
        yield run_slurm_command
        run_slurm_command("scancel", "--partition=all")
        wait_until(lambda: not run_slurm_command("squeue", "--noheader"))


def find_rank_processes(run_directory):
    processes = psutil.process_iter(["name", "cmdline"])
    return [
        p
        for p in processes
        if p.info["name"] == "greyreid" and str(run_directory) in (p.info["cmdline"] or ())
    ]


def test_slurm_time_limit_requeues_and_resumes_the_job(
    slurm, synthetic_dataset, two_host_run, tmp_path
):
    resources = ["--nodes=1", "--ntasks-per-node=2", "--gpus-per-node=0", "--cpus-per-task=1"]
    arguments = make_train_arguments(
        synthetic_dataset, run_directory := tmp_path / "run", *SETTINGS
    )[1:]
    job_id = int(slurm("sbatch", "--parsable", *resources, ROOT / "launch/train.slurm", *arguments))
    wait_until(lambda: read_metric(run_directory))

    # Slurm checks time limits every 30 s, so suspend the ranks. Its signal resumes them.
    ranks = find_rank_processes(run_directory)
    assert len(ranks) == 2
    for rank in ranks:
        rank.suspend()
    slurm("scontrol", "update", f"JobId={job_id}", "TimeLimit=3")
    wait_until(lambda: not find_rank_processes(run_directory))
    slurm("scontrol", "update", f"JobId={job_id}", "TimeLimit=60")

    wait_until(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", job_id), 300)
    assert "Restarts=1" in slurm("scontrol", "show", "job", job_id)
    assert "the same command resumes" in (tmp_path / f"slurm-{job_id}.out").read_text()
    assert_same_weights(run_directory, two_host_run)
    assert read_metric(run_directory) == read_metric(two_host_run)
