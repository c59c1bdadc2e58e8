"""A private Slurm on loopback: two nodes on this machine, with files that pose as their GPUs."""

import getpass
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.end_to_end.server import ROOT, free_port, wait_until

PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
IS_INSTALLED = all(
    shutil.which(name, path=PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch")
)
NODES = ("node1", "node2")
NUM_GPUS = 8
GRACE_S = 130  # from SIGTERM to SIGKILL, after scancel and after preemption

SETTINGS = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
GresTypes=gpu
FirstJobId={port}
KillWait={grace_s}
PreemptType=preempt/partition_prio
PreemptMode=cancel
NodeName=DEFAULT CPUs=64 RealMemory=1000000 Gres=gpu:{num_gpus}
{nodes}
PartitionName=usual Nodes=ALL Default=YES GraceTime={grace_s}
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Cluster:
    def __init__(self, folder):
        self.env = os.environ | {"PATH": PATH, "SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *command):
        words = list(map(str, command))
        return subprocess.check_output(words, env=self.env, cwd=ROOT, text=True).strip()

    def describe(self, job_id):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job_id)))


@contextmanager
def private_cluster():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _configure(folder)
        cluster = Cluster(folder)

        def start(*command):
            daemon = stack.enter_context(subprocess.Popen(command, env=cluster.env, cwd=folder))
            stack.callback(daemon.terminate)

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        wait_until(
            lambda: cluster.run("sinfo", "-hNp", "usual", "-o%t").split() == ["idle"] * 2, 60
        )
        yield cluster


def _configure(folder):
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))
    for index in range(NUM_GPUS):
        (folder / f"gpu{index}").symlink_to(os.devnull)
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{NUM_GPUS - 1}]\n")
    host = socket.gethostname().partition(".")[0]
    nodes = [
        f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()}"
        for node in NODES
    ]
    settings = SETTINGS.format(
        host=host,
        port=free_port(),
        user=getpass.getuser(),
        folder=folder,
        grace_s=GRACE_S,
        num_gpus=NUM_GPUS,
        nodes="\n".join(nodes),
    )
    (folder / "slurm.conf").write_text(settings)
