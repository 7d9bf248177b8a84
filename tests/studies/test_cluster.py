"""Studies on a real Dask scheduler and two worker processes, all on 127.0.0.1."""

import json
import pickle
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

import pkfilter as pk
from pkfilter.workers import cluster
from tests.studies.cases import assert_same_study, random_slope, wait_until

distributed = pytest.importorskip("distributed")

REPLICATES = 6
DESIGNS = {"sparse": pk.Design([1, (2, 4), 8], subjects=12), "rich": pk.Design([1, 2, 4, 8], subjects=12)}
ARGUMENTS = {"model": random_slope().spec, "designs": DESIGNS, "replicates": REPLICATES, "workers": 1, "seed": 1}
CLIENT = """
import pickle, sys
import pkfilter as pk
from pkfilter.workers import cluster

with cluster(sys.argv[1]) as executor:
    pk.study(**pickle.load(sys.stdin.buffer), executor=executor, checkpoint=sys.argv[2])
"""


def run(address=None, checkpoint=None):
    with cluster(address) as executor:
        return pk.study(**ARGUMENTS, executor=executor, checkpoint=checkpoint)


def finished(checkpoint):
    return checkpoint.read_bytes().count(b"\n") - 1 if checkpoint.exists() else 0


class Cluster(NamedTuple):
    address: str
    client: object
    workers: dict


@pytest.fixture(scope="module")
def local():
    return run()


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    folder, processes = tmp_path_factory.mktemp("dask"), {}

    def start(name, *arguments):
        command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
        with (folder / f"{name}.log").open("w") as log:
            # Without a dashboard, Dask still serves its health checks on this address.
            processes[name] = subprocess.Popen([*command, "--dashboard-address", "127.0.0.1:0"], cwd=folder, stderr=log)

    try:
        contact = folder / "scheduler.json"
        start("scheduler", "scheduler", "--port", "0", "--scheduler-file", contact)
        wait_until(lambda: contact.exists() and contact.read_text().rstrip().endswith("}"))
        address = json.loads(contact.read_text())["address"]
        for name in ("one", "two"):
            start(name, "worker", address, "--name", name, "--nthreads", "1", "--no-nanny", "--local-directory", folder)
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            yield Cluster(address, client, processes)
    finally:
        for process in processes.values():
            process.kill()
            process.wait()


def test_the_result_is_the_local_one(dask, local):
    assert_same_study(run(dask.address), local)
    executed = dask.client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert sum(executed.values()) == 2 * REPLICATES and min(executed.values()) > 0


def test_a_killed_client_resumes(dask, local, tmp_path):
    checkpoint = tmp_path / "study.jsonl"
    command = [sys.executable, "-c", CLIENT, dask.address, checkpoint]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as client:
        try:
            client.stdin.write(pickle.dumps(ARGUMENTS))
            client.stdin.close()
            wait_until(lambda: finished(checkpoint) >= 2 or client.poll() is not None)
        finally:
            client.kill()
    assert 2 <= finished(checkpoint) < 2 * REPLICATES
    assert_same_study(run(dask.address, checkpoint), local)
    assert finished(checkpoint) == 2 * REPLICATES


def test_a_killed_worker_loses_nothing(dask, local, tmp_path):
    checkpoint = tmp_path / "study.jsonl"

    def kill_midway():
        wait_until(lambda: finished(checkpoint) >= 2)
        dask.workers["two"].kill()
        return finished(checkpoint)

    with ThreadPoolExecutor(1) as thread:
        killed_at = thread.submit(kill_midway)
        assert_same_study(run(dask.address, checkpoint), local)
    assert killed_at.result() < 2 * REPLICATES - 2
    assert len(dask.client.nthreads()) == 1


def test_an_address_with_no_scheduler_is_named(monkeypatch):
    monkeypatch.setattr("pkfilter.workers._CONNECT_SECONDS", 0.2)
    with socket.socket() as reserved:  # bound but not listening, so nothing else can be at this port
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(pk.OptionError, match="No Dask scheduler"), cluster(address):
            pass
