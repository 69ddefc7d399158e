"""Which clusters are refused. dask's client is replaced, so nothing is looked up or connected to."""

from unittest.mock import Mock

import pytest

from mtptune.core.errors import InputError

connection = pytest.importorskip("mtptune.cluster.connection")

PLAIN = ["tcp://192.0.2.1:8786", "192.0.2.1:8786", "ws://box.invalid:1", "box.invalid", "tcp://0.0.0.0:1"]


@pytest.fixture(autouse=True)
def client(monkeypatch):
    made = Mock()
    made.return_value.scheduler_info.return_value = {"address": "tcp://127.0.0.1:8786"}
    made.return_value.nthreads.return_value = {"tcp://127.0.0.2:1": 1}
    monkeypatch.setattr(connection, "_Client", made)
    return made


@pytest.mark.parametrize("address", [*PLAIN, "tcp://[2001:db8::1]:1", "localhost.invalid:1", "tcp://:8786"])
def test_no_tls_beyond_loopback_is_refused_before_connecting(cli, client, tmp_path, address):
    outcome = cli("sweep", "a.gguf", "--scheduler", address, "-o", tmp_path / "run")
    assert (outcome.code, "--trust-network" in outcome.err, client.called) == (2, True, False)


@pytest.mark.parametrize("address", PLAIN)
def test_the_user_can_vouch_for_the_network(cli, client, tmp_path, address):
    client.side_effect = OSError("nobody there")
    outcome = cli("sweep", "a.gguf", "--scheduler", address, "--trust-network", "-o", tmp_path / "run")
    assert "nobody there" in outcome.err


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:1", "localhost:1", "tcp://[::1]:1", "ws://127.0.0.2:1"])
def test_loopback_needs_no_tls(client, address):
    with connection.connect(address) as connected:
        assert connected is client.return_value


@pytest.mark.parametrize("scheme", ["tls", "wss"])
def test_tls_without_certificates_is_refused_before_connecting(client, scheme):
    with pytest.raises(InputError, match="no certificates"), connection.connect(f"{scheme}://192.0.2.1:1"):
        pass
    assert not client.called


def test_a_scheduler_file_is_not_taken_for_a_host():
    with pytest.raises(InputError, match="scheduler file"), connection.connect("scheduler.json"):
        pass


@pytest.mark.parametrize(
    ("asked", "answer"), [("scheduler_info", {"address": PLAIN[0]}), ("nthreads", {PLAIN[0]: 1})]
)
def test_a_cluster_reached_on_loopback_must_stay_there(client, asked, answer):
    getattr(client.return_value, asked).return_value = answer
    with pytest.raises(InputError, match="has no TLS"), connection.connect("127.0.0.1:8786"):
        pass
    assert client.return_value.close.called
