import json
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtptune.record.lines import endpoint_of, line_for, starts_a_recording

NOON = datetime(2026, 1, 2, 12, tzinfo=UTC)


def line(body):
    return line_for("/v1/messages", NOON, json.dumps(body).encode())


@pytest.mark.parametrize("prefix", ["", "/upstream/org/qwen"])
@pytest.mark.parametrize(
    "path",
    [
        "/v1/chat/completions",
        "/chat/completions",
        "/v1/messages",
        "/v1/responses",
        "/responses",
        "/completion",
        "/completions",
        "/v1/completions",
    ],
)
def test_generating_requests_are_known_under_any_prefix(prefix, path):
    assert endpoint_of("POST", prefix + path) == path
    assert endpoint_of("OPTIONS", prefix + path) is None


@pytest.mark.parametrize(
    "path", ["/v1/messages/count_tokens", "/v1/chat/completions/input_tokens", "/v1/embeddings", "/tokenize"]
)
def test_other_requests_are_not(path):
    assert endpoint_of("POST", path) is None


def test_keys_are_left_out_and_what_only_sounds_like_one_stays():
    tool = {"name": "login", "input_schema": {"properties": {"api_key": {"type": "string"}}}}
    kept = {"max_tokens": 9, "return_tokens": True, "add_bos_token": False, "top_k": 4}
    names = ("api_key", "apiKey", "x-api-key", "Authorization", "token", "access_token", "client_secret")
    body = {
        **kept,
        **dict.fromkeys(names, "hunter2"),
        "tools": [tool, {"type": "mcp", "headers": {"X": "hunter2"}, "authorization": "hunter2"}],
        "mcp_servers": [{"name": "a", "authorization_token": "hunter2"}],
    }
    assert json.loads(line(body)) == {
        "method": "POST",
        "url": "/v1/messages",
        "time": "2026-01-02T12:00:00.000+00:00",
        "body": {**kept, "tools": [tool, {"type": "mcp"}], "mcp_servers": [{"name": "a"}]},
    }


@given(st.text(st.characters() | st.sampled_from("\n\r\u2028\x85\ud83d")))
def test_any_text_stays_on_one_line(text):
    (only,) = line({"prompt": text}).decode().splitlines()
    assert json.loads(only)["body"]["prompt"] == json.loads(json.dumps(text))


@given(st.binary().filter(lambda data: b"}" not in data) | st.sampled_from([b'{"a":NaN}', b"[" * 10**5]))
def test_what_is_not_a_json_object_gets_no_line(body):
    assert line_for("/completion", NOON, body) is None


def test_a_recording_is_known_wherever_it_was_torn_and_however_it_was_saved():
    whole = line({"prompt": "a"})
    for cut in range(len(whole)):
        assert starts_a_recording(whole[:cut])
        assert starts_a_recording(whole[:cut] + b"\n" + whole)
    assert starts_a_recording(f"\r\n{json.dumps(json.loads(whole))}\r\n".encode("utf-8-sig"))


@pytest.mark.parametrize(
    "head",
    [b"GGUF\3\0", b'{\n  "a": 1\n}', b'{"prompt":"a"}\n', b'{"method":"POST","url":"/v1/x","body":{}}\n'],
)
def test_other_files_are_not_recordings(head):
    assert not starts_a_recording(head)
