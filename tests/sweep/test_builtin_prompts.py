import ast
import re
import subprocess
import sys
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtptune.core.errors import InputError
from mtptune.sweep.workloads.builtin.prompts import WORKLOADS, builtin_prompt, filler_text


def runs(text, length):
    words = text.split()
    return {tuple(words[start : start + length]) for start in range(len(words) - length + 1)}


def code_of(prompt):
    return re.search(r"```(\w+)\n(.*)\n```", prompt, re.DOTALL).groups()


@pytest.mark.parametrize("workload", WORKLOADS)
def test_no_prompt_comes_twice(workload):
    assert len({builtin_prompt(workload, index) for index in range(600)}) == 600


@pytest.mark.parametrize("workload", WORKLOADS)
def test_neighbours_share_no_long_passage(workload):
    # The closing request is not something that an answer repeats.
    prompts = [builtin_prompt(workload, index) for index in range(24)]
    texts = [prompt.rpartition("\n\n")[0] or prompt for prompt in prompts]
    for one, other in combinations([runs(text, 16) for text in texts], 2):
        assert not one & other


def test_another_process_gets_the_same_prompts():
    script = "from mtptune.sweep.workloads.builtin.prompts import *\n"
    script += "print([builtin_prompt(w, 77) for w in WORKLOADS])"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert ast.literal_eval(printed.stdout) == [builtin_prompt(workload, 77) for workload in WORKLOADS]


@pytest.mark.parametrize("index", range(32))
def test_code_to_edit_is_a_whole_function(index):
    language, code = code_of(builtin_prompt("edit", index))
    assert 12 <= len(code.splitlines()) <= 20
    if language == "python":
        (function,) = ast.parse(code).body
        assert isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef)
    else:
        assert code.count("{") == code.count("}")


def test_every_rename_names_something_in_the_code():
    prompts = [builtin_prompt("edit", index) for index in range(96)]
    renames = [(found, p) for p in prompts for found in re.findall(r"Rename [\w ]*`(\w+)` to `(\w+)`", p)]
    assert len(renames) > 30
    for (old, new), prompt in renames:
        names = re.findall(r"\w+", code_of(prompt)[1])
        assert old in names
        assert new not in names


@given(st.integers(0, 10**6))
def test_documents_are_complete_and_of_one_size(index):
    prompt = builtin_prompt("summary", index)
    assert 420 <= len(prompt.split()) <= 620
    assert not set("<|>") & set(prompt)


@given(st.integers(0, 3000), st.integers(-5, 10**9))
def test_filler_has_the_length_asked_for(n_words, seed):
    assert len(filler_text(n_words, seed).split()) == n_words


def test_filler_depends_on_its_seed_alone():
    assert filler_text(200, 1) == filler_text(200, 1)
    assert not runs(filler_text(200, 1), 16) & runs(filler_text(200, 2), 16)


def test_an_unknown_workload_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'summary'"):
        builtin_prompt("sumary", 0)
