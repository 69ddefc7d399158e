import json
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtptune.record.lines import endpoint_of, line_for, starts_a_recording
from mtptune.sweep.workloads.prompt_files.reading import read_prompts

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


KEYS = st.dictionaries(
    st.sampled_from(["api_key", "X-Api-Key", "authorization", "GITHUB_PAT", "passphrase", "http_headers"]),
    st.just("hunter2"),
    min_size=1,
)
ADDRESSES = st.sampled_from(
    [
        "https://me:hunter2@mcp.example/sse",
        "https://me:a/b#hunter2@mcp.example",
        "https://hunter2@mcp.example",
        "wss://mcp.example?k=hunter2",
        "https://mcp.example?k=a@hunter2",
        "https://mcp.example/#hunter2",
        "https://mcp.example/s/hunter2/mcp",
        "me:hunter2@mcp.example/sse?k=hunter2",
    ]
)
HIDDEN = st.recursive(
    KEYS | st.dictionaries(st.sampled_from(["url", "server_url"]), ADDRESSES, min_size=1),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=2)
        | st.dictionaries(st.sampled_from(["config", "parameters", "input", "a"]), inner, min_size=1)
    ),
    max_leaves=4,
)
SCHEMA = {"properties": {"token": {"type": "string", "default": "https://me@example.org/a?b#c"}}}
PROMPT = {
    "messages": [{"role": "user", "content": [{"type": "tool_use", "input": {"api_key": "https://a/b?c"}}]}],
    "response_format": {"type": "json_schema", "schema": SCHEMA},
    "chat_template_kwargs": {"bos_token": "<s>"},
}
FUNCTIONS = [
    {"type": "function", "function": {"name": "a", "description": "See https://a/b", "parameters": SCHEMA}},
    {"type": "function", "name": "b", "parameters": SCHEMA},
    {"name": "c", "input_schema": SCHEMA},
]


@settings(derandomize=True)
@given(
    HIDDEN,
    st.sampled_from(["tools", "mcp_servers", "metadata", "provider"]),
    st.sampled_from([None, "extra_body", "extra_params"]),
)
def test_no_key_outside_the_prompt_is_saved_and_the_prompt_stays_whole(hidden, holder, wrapper):
    body = {**PROMPT, "tools": FUNCTIONS}
    tool = {"type": "mcp"} | (hidden if isinstance(hidden, dict) else {"list": hidden})
    body[holder] = [*body.get(holder, []), tool]
    saved = line({wrapper: body} if wrapper else body)
    assert b"hunter2" not in saved
    kept = json.loads(saved)["body"]
    kept = kept[wrapper] if wrapper else kept
    assert ({name: kept[name] for name in PROMPT}, kept["tools"][:3]) == (PROMPT, FUNCTIONS)


def test_an_address_keeps_its_host():
    body = {"mcp_servers": [{"url": "https://me:pw@mcp.example:8443/k/sse?k=1"}]}
    assert json.loads(line(body))["body"] == {"mcp_servers": [{"url": "https://mcp.example:8443"}]}


def test_a_torn_line_is_reported_under_one_number(tmp_path):
    whole = line({"prompt": "a"})
    (tmp_path / "work.jsonl").write_bytes(whole + whole[:20] + b"\n" + line({"prompt": "b"}))
    (finding,) = read_prompts(tmp_path / "work.jsonl").findings
    assert finding.message.count("line") == 1 and "line 2" in finding.message
