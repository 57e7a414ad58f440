"""A real Slurm cluster of one node, on the loopback interface. It needs slurmctld and slurmd."""

import getpass
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

from helpers import wait_until

IS_INSTALLED = all(map(shutil.which, ("slurmctld", "slurmd", "sbatch")))
CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
PartitionName=all Nodes=localhost Default=YES
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def cluster(folder):
    """Yield the path of its slurm.conf, which Slurm's commands take from SLURM_CONF."""
    folder.mkdir()
    ports = {"controller_port": free_port(), "node_port": free_port()}
    (folder / "slurm.conf").write_text(
        CONFIG.format(folder=folder, user=getpass.getuser(), **ports)
    )
    env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}

    def is_ready():
        return subprocess.run(["sinfo", "-ho%t"], env=env, capture_output=True).stdout == b"idle\n"

    with ExitStack() as stack:
        log = stack.enter_context((folder / "daemons.log").open("w"))
        for daemon in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "localhost"]):
            process = subprocess.Popen(daemon, env=env, stdout=log, stderr=log)
            stack.callback(stack.enter_context(process).terminate)
        wait_until(is_ready)
        try:
            yield folder / "slurm.conf"
        finally:
            subprocess.run(["scancel", "--partition=all"], env=env)
