"""The built-in sessions: their sizes, their shape, and what an n-gram drafter could remember of them."""

import ast
import hashlib
import json
import re
from itertools import pairwise

import pytest

from mtptune.sweep.workloads.builtin.documents import records
from mtptune.sweep.workloads.builtin.prompts import WORKLOADS, builtin_prompt
from mtptune.sweep.workloads.builtin.sessions import (
    SESSIONS,
    TOOLS,
    as_plain_text,
    history,
    size_chars,
    system,
    turns,
)

each_kind = pytest.mark.parametrize("kind", SESSIONS)


def calls(messages):
    made = (call["function"] for message in messages for call in message.get("tool_calls", ()))
    return [(call["name"], json.loads(call["arguments"])) for call in made]


def runs(messages, length):
    """Every run of `length` tokens, split about as a tokenizer would."""
    texts = [m["content"] for m in messages] + [v for _, given in calls(messages) for v in given.values()]
    tokens = re.findall(r"[A-Za-z]+|\n\s*|\S", "\n".join(texts))
    return list(zip(*(tokens[start:] for start in range(length)), strict=False))


def session(kind, index, turn_chars=1500):
    return sum(turns(kind, index, 4, turn_chars), ())


def requests(kind, index, turn_chars):
    messages = system(kind) + history(kind, 12_000)
    for turn in turns(kind, index, 4, turn_chars):
        messages += turn
        yield messages


def test_the_tools_and_system_prompts_leave_room_in_a_small_context():
    assert len(json.dumps(TOOLS)) < 1300
    assert all(size_chars(system(kind)) < 600 for kind in SESSIONS)


@each_kind
def test_a_history_has_the_size_asked_for(kind):
    assert history(kind, 199) == history(kind, -5) == ()
    for chars in (*range(200, 9000, 97), 130_000, 1_000_000):
        messages = history(kind, chars)
        assert abs(size_chars(messages) - chars) <= max(150, chars * 0.02)
        assert (messages[0]["role"], messages[-1]["role"]) == ("user", "assistant")
        assert messages[-1]["content"]


@each_kind
def test_a_longer_history_extends_a_shorter_one_but_for_its_last_exchange(kind):
    for short, long in pairwise(history(kind, chars) for chars in range(200, 30_000, 450)):
        last = max(number for number, message in enumerate(short) if message["role"] == "user")
        assert long[:last] == short[:last]


@each_kind
@pytest.mark.parametrize("turn_chars", [600, 1000, 4000])
def test_a_turn_adds_about_the_size_asked_for(kind, turn_chars):
    for index in range(36):
        for turn in turns(kind, index, 4, turn_chars):
            assert -150 < size_chars(turn) - turn_chars < 250  # a function to edit is never cut


@each_kind
@pytest.mark.parametrize("turn_chars", [600, 4000])
def test_roles_suit_a_strict_template(kind, turn_chars):
    needs = {tool["function"]["name"]: tool["function"]["parameters"]["required"] for tool in TOOLS}
    for index in range(4):
        starts = [turn[0]["role"] for turn in turns(kind, index, 4, turn_chars)]
        assert starts == ["user", "assistant", "assistant", "assistant"]
        for messages in requests(kind, index, turn_chars):
            roles = "".join("c" if "tool_calls" in m else m["role"][0] for m in messages)
            assert re.fullmatch("s(u(ct)*a)*u(ct)*", roles)
        ids = [
            (a["tool_calls"][0]["id"], b["tool_call_id"]) for a, b in pairwise(messages) if "tool_calls" in a
        ]
        assert all(made == answered and re.fullmatch("[A-Za-z0-9]{9}", made) for made, answered in ids)
        assert len(set(ids)) == len(ids)
        assert bool(ids) == (kind == "agent")
        assert all(list(given) == needs[name] for name, given in calls(messages))


def test_the_agent_reads_valid_python_and_edits_text_that_is_there():
    messages = history("agent", 130_000) + sum(
        (session("agent", index, 4000) for index in range(0, 40, 4)), ()
    )
    files, edits = {}, 0
    for asked, result in pairwise(messages):
        for name, given in calls([asked]):
            if name == "read_file":
                files[given["path"]] = text = result["content"]
                if given["path"].endswith(".py") and "Explain in detail" not in text:
                    ast.parse(text)
            elif name == "edit_file":
                assert files[given["path"]].count(given["old"]) == 1
                assert given["new"] != given["old"]
                edits += 1
    assert edits > 20


def test_plain_text_alternates_and_keeps_the_cached_prefix():
    plain = [as_plain_text(system("agent")), *map(as_plain_text, requests("agent", 0, 2000))]
    for before, after in pairwise(plain):
        assert after[: len(before)] == before
        assert re.fullmatch("s(ua)*u", "".join(message["role"][0] for message in after))
        assert all(set(message) == {"role", "content"} and message["content"] for message in after)
    assert all(tool["function"]["name"] in plain[0][0]["content"] for tool in TOOLS)


def test_plain_text_leaves_a_chat_as_it_is():
    *_, messages = requests("chat", 0, 1000)
    assert as_plain_text(messages) == messages


@each_kind
def test_a_history_repeats_itself_no_more_than_real_code(kind):
    seen = runs(history(kind, 130_000), 12)
    assert 1 - len(set(seen)) / len(seen) < 0.07  # as much of Python's asyncio package has 0.07


@each_kind
def test_a_history_gives_away_no_prompt_and_no_turn(kind):
    seen = set(runs(history(kind, 130_000), 24))
    prompts = [{"content": builtin_prompt(name, index)} for name in WORKLOADS for index in range(32)]
    assert seen.isdisjoint(runs(prompts, 24))
    asked = runs(sum((session(kind, index) for index in range(20)), ()), 24)
    assert sum(run in seen for run in asked) < 0.002 * len(asked)


@each_kind
def test_a_hundred_sessions_share_no_long_passage(kind):
    seen = set()
    for index in range(100):
        passages = set(runs(session(kind, index, 1000), 48))
        assert seen.isdisjoint(passages)
        seen |= passages


def test_the_agents_tasks_rotate_and_use_the_written_functions():
    functions = [record.split("\n---\n")[1] for record in records("edit.txt")]
    firsts = [turns("agent", index, 1, 1500)[0][-1]["content"] for index in range(4)]
    assert any(code in firsts[0] for code in functions)
    assert "FAILED" in firsts[1]
    assert any(line.split(": ", 1)[1] in firsts[2] for line in records("code.txt", "\n"))
    assert "what this code does" in firsts[3]


def test_the_text_is_the_same_everywhere():
    """A resumed run pairs new samples with stored ones, so both must come from one text."""
    made = [(system(kind), history(kind, 30_000), session(kind, 0), session(kind, 41)) for kind in SESSIONS]
    assert hashlib.sha256(json.dumps(made).encode()).hexdigest()[:16] == "b60f1f50654269aa"
