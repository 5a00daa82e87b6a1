"""The main job on dask workers that share neither a network stack nor files with the driver."""

import shutil
import subprocess

import pytest
from checks import run_script
from main_job import DEFINITIONS, assert_runs_agree

# The driver has a namespace of its own too, so nothing listens on the host's interfaces.
DRIVER = """
import os, subprocess, sys, time
from distributed import Client, LocalCluster

def ip(*words):
    subprocess.run(["ip", *words], check=True)

def start_worker(number, scheduler):
    folder = os.getcwd()
    worker = subprocess.Popen(
        ["unshare", "--net", "--mount", "sh", "-ec",
         f"mount -t tmpfs none {folder}; cd {folder}; echo; read go; ip link set lo up; "
         f"ip addr add 10.77.0.{number}/24 dev inner{number}; ip link set inner{number} up; "
         f"exec {sys.executable} -m distributed.cli.dask_worker {scheduler} --host 10.77.0.{number} "
         "--nthreads 1 --no-nanny --no-dashboard"],
        stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | {"PYTHONPATH": ""},
    )
    worker.stdout.readline()
    ip("link", "add", f"outer{number}", "type", "veth", "peer", "name", f"inner{number}",
       "netns", str(worker.pid))
    ip("link", "set", f"outer{number}", "master", "bridge0", "up")
    worker.stdin.write(b"go\\n")
    worker.stdin.close()
    return worker

ip("link", "set", "lo", "up")
ip("link", "add", "bridge0", "type", "bridge")
ip("addr", "add", "10.77.0.1/24", "dev", "bridge0")
ip("link", "set", "bridge0", "up")
minimise(None)
options = {"host": "10.77.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
with LocalCluster(n_workers=0, **options) as cluster, Client(cluster) as client:
    workers = [start_worker(number, cluster.scheduler_address) for number in (2, 3)]

    def churn(optimizer):
        if optimizer.nevals == 3:
            workers.append(start_worker(4, cluster.scheduler_address))
            client.wait_for_workers(3, timeout=100)
        if optimizer.nevals == 6:
            workers[0].kill()

    try:
        client.wait_for_workers(2, timeout=100)
        with safeexec.wrap(client) as ex:
            minimise(ex, churn)
            assert not any(client.run(os.path.exists, ex._dispatcher.folder).values())
            assert not any(client.run(os.path.exists, os.path.abspath(__file__)).values())
            assert len(ex.stats().workers) == 3, ex.stats()
    finally:
        for worker in workers:
            worker.kill()
"""


@pytest.mark.cluster
@pytest.mark.timeout(900)
def test_workers_join_and_leave_in_mid_run(tmp_path):
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("needs the programs ip and unshare")
    probe = ["unshare", "--net", "--mount", "ip", "link", "add", "v0", "type", "veth", "peer", "name", "v1"]
    if subprocess.run(probe, check=False).returncode:
        pytest.skip("needs the privilege to make network namespaces")
    script = DEFINITIONS.format(qubits=4, depth=2) + DRIVER
    options = {"launcher": ["unshare", "--net"], "env": {"TMPDIR": str(tmp_path)}, "timeout": 880}
    assert_runs_agree(run_script(script, tmp_path, **options), runs=2)
