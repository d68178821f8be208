"""A real Slurm, in a network namespace of its own."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pandas as pd
import pytest

from tests.support import ROOT, Gate, run, run_folders, wait_until, write_study

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare"])),
    reason="needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2",
)

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=15
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MessageTimeout=100
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=1000
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    """Gives the prefix that runs a command on the cluster's network."""
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(host=socket.gethostname().partition(".")[0], folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(64))
    (folder / "munge.key").chmod(0o600)
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    with contextlib.ExitStack() as stack, open(folder / "daemons.log", "w") as log:

        def daemon(*command):
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.terminate)
            return process

        network = f"ip link set lo up && ip address add 127.0.0.2/8 dev lo && touch {folder}/up && exec sleep 3600"
        holder = daemon("unshare", "--net", "sh", "-c", network)
        wait_until((folder / "up").exists, holder)
        inside = ["nsenter", f"--target={holder.pid}", "--net"]
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        munge = daemon(*inside, "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, munge)
        daemon(*inside, "slurmctld", "-D")
        daemon(*inside, "slurmd", "-D", "-N", "localhost")
        stack.callback(subprocess.run, [*inside, "scancel", "--user=root"], check=False)
        yield inside


@pytest.fixture
def gate(tmp_path, monkeypatch):
    """A job sets PYTHONPATH itself, so the gate joins it on the way to `srun`."""
    (srun := tmp_path / "bin/srun").parent.mkdir()
    srun.write_text(f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{Gate.HOOK}" exec {shutil.which("srun")} "$@"\n')
    srun.chmod(0o755)
    monkeypatch.setenv("PATH", str(srun.parent), prepend=os.pathsep)
    with Gate() as gate:
        for name, value in gate.variables.items():
            monkeypatch.setenv(name, value)
        yield gate


def test_a_study_with_a_plug_in_runs_to_its_report_through_a_signal_and_a_requeue(slurm, gate, tmp_path):
    def ask(*command):
        time.sleep(0.3)
        done = subprocess.run([*slurm, *command], capture_output=True, text=True, check=False)
        return None if done.returncode else done.stdout.split()

    wait_until(lambda: ask("sinfo", "--noheader", "--format=%t") == ["idle"])
    model, out = {"context": 32, "attention": "mixed_heads"}, tmp_path / "a 'b' $c %j"
    study = write_study(tmp_path, tokens=[100 * 256, 101 * 256], model=model, execution={"save_every": 5})
    plugin = Path(shutil.copy(ROOT / "experiments/ideas/mixed_heads.py", tmp_path))
    (tmp_path / "cluster.yaml").write_text("chip: cpu\nchips: 2\njob_hours: 1e-9\nslurm: {cpus_per_task: 1}\n")
    launch = ["launch", study, "--on", tmp_path / "cluster.yaml", "--out", out, "--plugin", plugin]
    assert run(*launch, prefix=slurm)[0].count("Submitted") == 2
    wait_until(lambda: gate.is_reached() or ask("squeue", "--noheader") == [])
    assert run(*launch, prefix=slurm)[0] == ""  # both jobs are live
    plugin.unlink()  # the jobs have their own copy
    ask("scancel", "--signal=TERM", *ask("squeue", "--noheader", "--states=running", "--format=%i"))
    wait_until(lambda: ask("squeue", "--noheader") == [])
    logs = "".join(path.read_text() for path in Path(out, "jobs").glob("*.log"))
    assert "saved at step" in logs and "resuming at step" in logs, logs
    states = json.loads(run("status", out, "--json", prefix=slurm)[0])["runs"]
    assert sorted((row["state"], row["restarts"]) for row in states) == [("done", 0), ("done", 1)], logs
    assert [folder.result()["layout"]["mesh"] for folder in run_folders(out)] == [[2, 1, 1]] * 2
    assert list(pd.read_csv(out / "results.csv").status) == ["done", "done"]
    assert (out / "report.html").exists()
