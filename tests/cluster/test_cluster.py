import json
import os
import shutil
import signal
import socket
import subprocess
from collections import Counter
from itertools import groupby

import pytest

from tests.support.fake_server import launches, write_fake_server
from tests.support.gguf_files import write_model
from tests.support.sweeps import QUICK, is_gone, rows, servers_of, start, wait_for, write_grid

pytestmark = pytest.mark.slow

A, B, C = "127.0.0.2", "127.0.0.3", "127.0.0.4"


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model.gguf")


def fake(path, *rules):
    return write_fake_server(
        path / "llama-server", rules=[{"when": when.split(), "do": do} for when, do in rules]
    )


def on_path(server):
    return {"PATH": f"{server.parent}:/usr/bin:/bin"}


def sweep_args(cluster, model, tmp_path, *more):
    return ("sweep", model, "--scheduler", cluster.address, "-o", tmp_path / "run", "--json", *QUICK, *more)


def finished(process):
    out, err = process.communicate(timeout=900)
    assert process.returncode == 0, err
    assert "Traceback" not in err
    return json.loads(out)["machines"]


def test_like_hosts_share_one_search_with_their_own_files(cli, cluster, server_path, mtp_model, tmp_path):
    (tmp_path / "b").mkdir()
    own = shutil.copy(mtp_model, tmp_path / "b")
    cluster.add(A)
    cluster.add(B, MTPTUNE_MODELS=tmp_path / "b")
    (machine,) = finished(start(*sweep_args(cluster, mtp_model, tmp_path, "--engine", server_path)))
    run, result = tmp_path / "run", machine["result"]
    assert (machine["hosts"], machine["folder"]) == ([A, B], str(run))
    assert result == json.loads((run / "result.json").read_text())
    assert result["comparisons"][0]["rounds"] >= 3
    samples = rows(run)
    hosts = {row["launch"]: row["host"] for row in samples}
    assert min(Counter(hosts.values())[host] for host in (A, B)) >= 3
    for launch, host in hosts.items():
        assert (own in (run / "logs" / f"{launch:03}.log").read_text(errors="replace")) == (host == B)
    confirmed = {(row["round"], row["host"]) for row in samples if row["stage"] == "confirm"}
    assert len(confirmed) == len({round_ for round_, _ in confirmed})
    assert cli("export", run, "--format", "sh").code == 0


def test_a_fast_host_does_not_flatter_the_rivals_that_it_ran(cluster, model, tmp_path):
    rule = ("-ub 128", {"speed": 1.2})
    cluster.add(A, **on_path(fake(tmp_path / "a", rule)))
    cluster.add(B, **on_path(fake(tmp_path / "b", rule, ("-m", {"speed": 2}))))
    grid = write_grid(tmp_path, "ubatch: [96, 128, 192, 256, 384]")
    (machine,) = finished(start(*sweep_args(cluster, model, tmp_path, "--grid", grid)))
    best = machine["result"]["best"]
    assert best["settings"]["ubatch"] == 128
    assert (best["gain_low"], best["gain_high"]) == pytest.approx((1.2, 1.2), rel=0.06)
    assert {row["host"] for row in rows(tmp_path / "run") if row["stage"] == "grid"} == {A, B}


def test_unlike_machines_get_a_winner_each_and_resume_in_their_own_folders(cluster, model, tmp_path):
    servers = [
        fake(tmp_path / name, (f"-ub {size}", {"speed": 1.5})) for name, size in (("a", 64), ("b", 128))
    ]
    cluster.add(A, **on_path(servers[0]))
    cluster.add(B, bandwidth_share=0.4, **on_path(servers[1]))
    args = sweep_args(cluster, model, tmp_path, "--grid", write_grid(tmp_path, "ubatch: [64, 128]"))
    machines = finished(start(*args))
    winners = [(one["hosts"], one["result"]["best"]["settings"]["ubatch"]) for one in machines]
    assert winners == [([A], 64), ([B], 128)]
    assert len({one["folder"] for one in machines} - {str(tmp_path / "run")}) == 2
    before = list(map(launches, servers))
    assert finished(start(*args)) == machines
    assert list(map(launches, servers)) == before


def test_two_workers_on_one_host_take_turns_without_dasks_thread_limits(cluster, model, tmp_path):
    server = fake(tmp_path / "a")
    cluster.add(A, A, nanny=True, **on_path(server))
    grid = write_grid(tmp_path, "ubatch: [64, 128, 256]")
    (machine,) = finished(start(*sweep_args(cluster, model, tmp_path, "--grid", grid)))
    blocks = [
        block for block, _ in groupby(row["trial"].rpartition("/")[0] for row in rows(tmp_path / "run"))
    ]
    assert (machine["hosts"], len(blocks)) == ([A], len(set(blocks)))
    assert "OMP_NUM_THREADS" not in json.loads((tmp_path / "run" / "run.json").read_text())["environment"]


def test_a_host_with_another_model_or_none_is_left_out(cli, cluster, model, tmp_path):
    server = fake(tmp_path / "a")
    for name, layers in (("same", 2), ("other", 3)):
        (tmp_path / name).mkdir()
        write_model(tmp_path / name / "m.gguf", layers=layers)
    cluster.add(A, MTPTUNE_MODELS=tmp_path / "same", **on_path(server))
    cluster.add(B, MTPTUNE_MODELS=tmp_path / "other", **on_path(server))
    cluster.add(C, **on_path(server))
    here = cli(*sweep_args(cluster, tmp_path / "other" / "m.gguf", tmp_path, "--dry-run"))
    assert [one["hosts"] for one in here.json["machines"]] == [[B, C]]
    (machine,) = cli(*sweep_args(cluster, tmp_path / "m.gguf", tmp_path, "--dry-run")).json["machines"]
    assert machine["hosts"] == [A]
    said = " ".join(finding["message"] for finding in machine["plan"]["findings"])
    assert f"{B} is left out. Its {tmp_path}/other/m.gguf is not the model" in said
    assert f"{C} is left out. It has no m.gguf." in said
    nowhere = cli(*sweep_args(cluster, tmp_path / "absent.gguf", tmp_path))
    assert (nowhere.code, "MTPTUNE_MODELS" in nowhere.err) == (2, True)
    assert not (tmp_path / "run").exists()


def caught_mid_trial(worker, host, folder):
    """The worker's server, held still once it has answered some of a trial's prompts."""

    def catch():
        own = [row for row in rows(folder) if row["host"] == host]
        if (
            own
            and sum(row["launch"] == own[-1]["launch"] for row in own) == 1
            and (found := servers_of(worker))
        ):
            found[0].suspend()
            return found[0]
        return None

    return wait_for(catch)


def test_a_lost_worker_loses_no_sample_and_leaves_no_server(
    cluster, server_path, portable_path, small_model, tmp_path
):
    if server_path == portable_path and not os.environ.get("MTPTUNE_TEST_LARGE"):
        pytest.skip("it takes minutes on the portable build; set MTPTUNE_TEST_LARGE=1")
    cluster.add(A, B)
    more = ("--engine", server_path, "--grid", write_grid(tmp_path, "ubatch: [64, 128]"))
    args = sweep_args(cluster, small_model, tmp_path, *more, "--set", "spec=none")
    process = start(*({24: 16, "ctx=1024": "ctx=256"}.get(word, word) for word in args))
    victim = cluster.workers[f"{B}-1"]
    server = caught_mid_trial(victim, B, tmp_path / "run")
    before = rows(tmp_path / "run")
    victim.kill()
    wait_for(lambda: is_gone(server), 20)
    (machine,) = finished(process)
    after = rows(tmp_path / "run")
    assert after[: len(before)] == before
    assert "failed" not in {row["status"] for row in after}
    cut = [row for row in before if row["host"] == B][-1]["trial"]
    assert sum((row["trial"], row["host"]) == (cut, A) for row in after) >= 4
    whole = Counter((row["trial"], row["host"]) for row in after if row["trial"].startswith("grid/0"))
    assert len({trial.rpartition("/")[2] for (trial, _), answers in whole.items() if answers >= 4}) == 3
    assert "host-lost" in [finding["id"] for finding in machine["result"]["findings"]]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_when_the_sweep_ends_its_servers_do_and_another_host_resumes(cluster, model, tmp_path, ending):
    cluster.add(A, **on_path(fake(tmp_path / "a", ("-ub 128", "hang_in_request"))))
    args = sweep_args(cluster, model, tmp_path, "--grid", write_grid(tmp_path, "ubatch: [128]"))
    process = start(*args, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    worker = cluster.workers[f"{A}-0"]
    wait_for(lambda: any("128" in launch["args"] for launch in launches(tmp_path / "a" / "llama-server")))
    servers = wait_for(lambda: servers_of(worker))
    process.send_signal(ending)
    _, err = process.communicate(timeout=60)
    assert (process.returncode, "Traceback" in err) == (130 if ending == signal.SIGINT else -ending, False)
    wait_for(lambda: all(map(is_gone, servers)), 20 if ending == signal.SIGINT else 90)
    worker.kill()
    cluster.add(B, **on_path(fake(tmp_path / "b", ("-ub 128", {"speed": 1.5}))))
    (machine,) = finished(start(*args))
    assert machine["result"]["best"]["gain"] == pytest.approx(1.5, rel=0.03)


def test_over_tls(cli, unstarted, model, tmp_path, monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("openssl is absent")
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    making = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=mtptune", "-days", "1"]
    subprocess.run(["openssl", *making, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    settings = {"CA_FILE": certificate}
    for role in ("SCHEDULER", "WORKER", "CLIENT"):
        settings |= {f"{role}__KEY": key, f"{role}__CERT": certificate}
    with monkeypatch.context() as patch:
        for name, path in settings.items():
            patch.setenv(f"DASK_DISTRIBUTED__COMM__TLS__{name}", str(path))
        patch.setenv("DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION", "True")
        cluster = unstarted.start("tls")
        cluster.add(A, **on_path(fake(tmp_path / "a", ("-ub 128", {"speed": 1.5}))))
        args = sweep_args(cluster, model, tmp_path, "--grid", write_grid(tmp_path, "ubatch: [128]"))
        (machine,) = finished(start(*args))
    assert cluster.address.startswith("tls://")
    assert machine["result"]["best"]["verdict"] == "faster"
    stranger = cli(*args)
    assert (stranger.code, "certificates" in stranger.err) == (2, True)


def test_no_scheduler_or_no_worker_is_one_clear_message(cli, cluster, model, tmp_path, monkeypatch):
    assert "has no workers" in cli(*sweep_args(cluster, model, tmp_path)).err
    monkeypatch.setattr("mtptune.cluster.connection.CONNECT_S", 1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{closed.getsockname()[1]}", "smoke://signals", " "):
            outcome = cli("sweep", model, "--scheduler", address, "-o", tmp_path / "run")
            assert (outcome.code, "dask scheduler" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("scheme", "fix"), [("tcp", "with tls://"), ("tls", "certificates"), ("smoke", "dask scheduler")]
)
def test_a_refused_address_leaves_nothing_to_fail_at_exit(model, tmp_path, monkeypatch, scheme, fix):
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION", "True")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"{scheme}://127.0.0.1:{closed.getsockname()[1]}"
        process = start("sweep", model, "--scheduler", address, "-o", tmp_path / "run")
        _, err = process.communicate(timeout=120)
    assert (process.returncode, fix in err, "Traceback" in err) == (2, True, False), err
