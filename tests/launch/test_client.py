import json
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtptune.core.errors import InputError
from mtptune.launch.logs.failure import ServerError
from mtptune.launch.server.client import Client
from mtptune.launch.server.completion import completion_from, is_plausible

TIMINGS = {"prompt_n": 10, "prompt_ms": 1, "predicted_n": 33, "predicted_ms": 16}
LAST = f"data: {json.dumps({'stop': True, 'timings': TIMINGS})}\n\n".encode()


@pytest.fixture
def scripted():
    """The address of a server whose `answer(path, body)` gives a status and chunks."""
    servers = []

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                status, chunks = answer(
                    self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                )
                self.send_response(status)
                self.end_headers()
                with suppress(OSError):
                    for chunk in chunks:
                        self.wfile.write(chunk)

        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,)).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def complete(url, key=None, **options):
    return Client(url, key).complete([1], max_tokens=33, sampling={}, **options)


def test_a_real_answer_is_counted_and_a_repeat_is_not_cached(real, ask):
    with real() as server:
        tokens = server.client.prompt_tokens([{"role": "user", "content": "Tell me a story."}])
        first, second = ask(server), ask(server)
    assert tokens[0] != tokens[1]
    assert first.prompt_tokens == second.prompt_tokens == len(tokens)
    assert first.text == second.text != ""
    assert (first.tokens, first.drafted, first.by_position) == (32, 0, None)
    assert first.decode_tps == pytest.approx(31_000 / first.decode_ms)
    assert first.prefill_ms <= first.ttft_ms < first.wall_ms
    assert first.timing_plausible or second.timing_plausible


def test_real_drafts_are_accepted_and_ik_counts_them_by_position(real, ask, engine, mtp_flags):
    with real(*mtp_flags) as server:
        answer = ask(server)
        assert server.client.drafted == answer.drafted
    assert 0 < answer.accepted <= answer.drafted
    if engine.caps.family == "ik":
        assert [sum(column) for column in zip(*answer.by_position, strict=True)] == [
            answer.drafted,
            answer.accepted,
        ]


def test_threads_share_a_client(real, ask):
    with real("-np", "2") as server, ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda length: ask(server, max_tokens=length), (8, 12, 16, 20)))
    assert [answer.tokens for answer in answers] == [8, 12, 16, 20]


def test_a_false_speed_is_caught_by_the_clock(serve, fake, ask):
    with serve(fake("false_timing")) as server:
        assert not ask(server).timing_plausible


@pytest.mark.parametrize(
    ("prefill_ms", "decode_ms", "plausible"),
    [(990, 4000, True), (100, 3900, True), (990, 2000, False), (990, 9000, False), (9000, 4000, False)],
)
def test_claimed_times_against_a_request_of_five_seconds(prefill_ms, decode_ms, plausible):
    assert is_plausible(prefill_ms, decode_ms, ttft_ms=1000, wall_ms=5000) is plausible


def test_one_token_has_no_decode_speed():
    last = {"timings": TIMINGS | {"predicted_n": 1, "predicted_ms": 0.001}, "stop_type": "eos"}
    answer = completion_from(last, "", ttft_ms=1, wall_ms=1)
    assert answer.decode_tps is None


JSON = st.recursive(st.none() | st.floats() | st.integers() | st.text(max_size=3), st.lists, max_leaves=3)


@given(st.sampled_from([*TIMINGS, "draft_n", "draft_by_depth"]), JSON)
def test_odd_timings_give_an_answer_or_one_error(name, value):
    try:
        answer = completion_from({"timings": TIMINGS | {name: value}}, "", ttft_ms=1, wall_ms=20)
    except ServerError as error:
        assert error.failure.kind == "request_error"
    else:
        assert answer.decode_tps is None or answer.decode_tps > 0


def test_a_stream_cut_anywhere_keeps_its_text(scripted):
    stream = ': ping\r\n\r\ndata: {"content": "a\u2028é\x85"}\r\n\r\n'.encode() + LAST
    assert complete(scripted(lambda *_: (200, (bytes([byte]) for byte in stream)))).text == "a\u2028é\x85"


def test_keep_alive_comments_do_not_hide_a_hang(scripted):
    def pings():
        for _ in range(200):
            time.sleep(0.02)
            yield b":\n\n"

    with pytest.raises(ServerError) as caught:
        complete(scripted(lambda *_: (200, pings())), stall_s=0.2)
    assert caught.value.failure.kind == "request_hang"


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (200, b'data: {"error": {"message": "Context size has been exceeded."}}\n\n', "context_full"),
        (200, b'error: {"message": "no slot"}\n\n', "request_error"),
        (200, b'data: {"content": "cut"}\n\n', "crash"),
        (200, b"data: <html>\n\n", "request_error"),
        (502, b"<html>Bad gateway</html>", "request_error"),
    ],
)
def test_bad_replies_are_named(scripted, status, body, kind):
    with pytest.raises(ServerError) as caught:
        complete(scripted(lambda *_: (status, [body])))
    assert caught.value.failure.kind == kind


@pytest.mark.parametrize("status", [400, 401])
def test_the_key_is_in_no_message(scripted, status):
    key = "sk-" + "private"
    with pytest.raises(ServerError) as caught:
        complete(scripted(lambda *_: (status, [f"bad header: Bearer {key}".encode()])), key)
    assert key not in "".join(traceback.format_exception(caught.value))


def test_a_proxy_in_the_environment_is_not_used(scripted, monkeypatch):
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", scripted(lambda *_: (500, [])))
    assert complete(scripted(lambda *_: (200, [LAST]))).decode_tps == 2000


def test_no_template_falls_back_to_the_text_and_bos_is_not_doubled(scripted):
    def answer(path, body):
        if path == "/apply-template":
            return 404, [b'{"error": {"message": "File Not Found"}}']
        return 200, [json.dumps({"tokens": [1, *body["content"].encode()]}).encode()]

    client = Client(scripted(answer))
    assert client.prompt_tokens([{"role": "user", "content": "hi"}]) == [1, *b"hi\n\n"]
    assert client.prompt_tokens([{"role": "user", "content": "\x01hi"}]) == [1, *b"hi\n\n"]


@pytest.mark.parametrize(
    "url",
    ["127.0.0.1:8080", " http://127.0.0.1:8080/v1/ ", "http://me:pw@127.0.0.1:8080/v1/chat/completions?k=1"],
)
def test_addresses_as_people_paste_them(url):
    assert Client(url).url == "http://127.0.0.1:8080"


@pytest.mark.parametrize("url", ["", "ftp://127.0.0.1", "http://127.0.0.1:port", "http://127.0.0.1:99999"])
def test_an_address_that_is_not_http_is_refused(url):
    with pytest.raises(InputError):
        Client(url)
