"""The files of prompts that users have."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtptune.core.errors import InputError
from mtptune.sweep.workloads.prompt_files.reading import read_prompts

SAVED_AS = st.tuples(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(["\n", "\r\n", "\n\n \n"])
)
TEXTS = st.lists(st.text('ab é"{\\\n\u2028', min_size=1).map(str.strip).filter(bool), min_size=1, unique=True)


def saved(folder, name, text, how=("utf-8", "\n")):
    (folder / name).write_bytes(text.replace("\n", how[1]).encode(how[0]))
    return folder / name


def texts(path):
    return [prompt.messages[-1]["content"] for prompt in read_prompts(path).prompts]


@given(TEXTS, SAVED_AS, st.sampled_from(["prompt", "messages"]))
def test_jsonl_prompts_survive_any_way_of_saving(tmp_path_factory, prompts, how, key):
    items = [{key: text if key == "prompt" else [{"role": "user", "content": text}]} for text in prompts]
    lines = "".join(json.dumps(item, ensure_ascii=False) + "\n" for item in items)
    assert texts(saved(tmp_path_factory.getbasetemp(), "p.jsonl", lines, how)) == prompts


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("p.txt", "one\n\n  two  \none\n", ["one", "two"]),
        ("p.txt", "one\nmore\n---\ntwo\n", ["one\nmore", "two"]),
        ("p.txt", "[draft] one\n{name} two", ["[draft] one", "{name} two"]),
        ("p.txt", '{"prompt": "one"}\n', ["one"]),
        ("p.jsonl", '```json\n{"prompt": "one"}\n```\n', ["one"]),
        ("p.json", '[\n {"Prompt": "one"},\n "two"\n]', ["one", "two"]),
        ("p.jsonl", '[{"role": "user", "content": "one"}, {"role": "assistant", "content": "x"}]', ["one"]),
        (
            "p.jsonl",
            '{"messages": [{"role": "user", "content": [{"type": "text", "text": "one"}]}]}',
            ["one"],
        ),
    ],
)
def test_prompt_file_forms(tmp_path, name, text, expected):
    assert texts(saved(tmp_path, name, text)) == expected


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"prompt": "a"}\n\n{"prompt": "b"\n', "line [34]: not valid JSON"),
        ('{"prompt": "a"}\n\n{"question": "b"}\n', 'line 3: there is no "prompt"'),
        ('{"prompt": "a", "temperature": "hot"}', "line 1: temperature cannot be 'hot'"),
        ("\n\n", "holds no prompts"),
    ],
)
def test_a_bad_prompt_is_named_by_its_line(tmp_path, text, complaint):
    with pytest.raises(InputError, match=complaint):
        read_prompts(saved(tmp_path, "p.jsonl", text))


@pytest.mark.parametrize(
    ("name", "text", "lines"),
    [
        ("p.txt", "a\n\nb\nc", [1, 3, 4]),
        ("p.txt", "a\nstill a\n---\n\nb\n---\nc", [1, 5, 7]),
        ("p.json", '[\n "a",\n {"prompt":\n "b"},\n\n "c"]', [2, 3, 6]),
    ],
)
def test_each_prompt_knows_its_line(tmp_path, name, text, lines):
    assert [prompt.line for prompt in read_prompts(saved(tmp_path, name, text)).prompts] == lines
