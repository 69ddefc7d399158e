"""Reading commands as they are pasted."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtptune.check.readers.shell import guess_shell, parse_command, read_pasted
from mtptune.core.errors import InputError
from mtptune.flags.commands.command import Command
from mtptune.flags.commands.quoting import write_command

PLAIN = ("-m", "my model.gguf", "-t", "8")


@pytest.mark.parametrize(
    "text",
    [
        "$ llama-server -m 'my model.gguf' -t 8",
        "(venv) me@box:~/ai$ llama-server -m my\\ model.gguf \\\n> -t 8",
        "[root@box ~]# llama-server -m 'my model.gguf' -t 8",
        "root@box:/srv# llama-server -m 'my model.gguf' -t 8",
        "# llama-server -m 'my model.gguf' -t 8",
        "> llama-server -m 'my model.gguf' \\\n> -t 8",
        "llama-server -m \u201cmy model.gguf\u201d \u2013t 8",
        "llama-server\u00a0-m\u00a0\u2018my model.gguf\u2019\u00a0-t\u200b 8",
        "\ufeffllama-server \\\r\n  -m 'my model.gguf' \\ \r\n  -t 8\r\n",
        "llama-server \\ -m 'my model.gguf' \\ -t 8",
        "llama-server -m 'my model.gguf' \\\n# -c 1 \\\n  -t 8  # all cores",
        "llama-server -m 'my model.gguf'\n  -t 8",
        "Here's mine:\n```bash\nllama-server -m 'my model.gguf' -t 8\n```\nIt's fast.",
        "Here's mine:\nllama-server -m 'my model.gguf' -t 8\nIt's fast.",
        "`llama-server -m 'my model.gguf' -t 8`",
        "-m 'my model.gguf' -t 8",
        "cd ~/ai && nohup llama-server -m 'my model.gguf' -t 8 >log 2>&1 &",
        "sudo -u ai nice -n 5 llama-server -m 'my model.gguf' -t 8 2>&1 | tee log",
        '#!/bin/sh\nM="my model"; N=4\nARGS="-t $((N * 2))"\nexec llama-server -m "${M}.gguf" $ARGS "$@"',
        'ARGS=(\n  -m "my model.gguf"\n  -t 8 # cores\n)\nllama-server "${ARGS[@]}"',
        "llama-server -m 'my model.gguf' -t ${THREADS:-8}",
        "docker run -v a:/b ghcr.io/ggml-org/llama.cpp:server -m 'my model.gguf' -t 8",
        "[Service]\nExecStart=llama-server -m 'my model.gguf' -t 8\nRestart=always",
    ],
)
def test_posix_as_it_is_found(text):
    assert guess_shell(text) == "posix"
    assert read_pasted(text).command == Command("llama-server", PLAIN)


@pytest.mark.parametrize(
    ("shell", "text"),
    [
        ("cmd", 'C:\\ai>llama-server.exe -m "my model.gguf" ^\nMore? -t 8'),
        ("cmd", '@echo off\nREM it\'s "fast\nset N=8\nllama-server.exe -m "my model.gguf" -t %N%\npause'),
        ("powershell", "PS C:\\ai> llama-server.exe -m 'my model.gguf' `\n>> -t 8"),
        ("powershell", '$m = \'my model\'\n& "llama-server.exe" -m "$M.gguf" `\n -t $(4*2)'),
    ],
)
def test_windows_as_it_is_found(shell, text):
    assert guess_shell(text) == shell
    assert read_pasted(text, shell).command.argv == ["llama-server.exe", *PLAIN]


def test_environment_and_pinning_are_kept():
    command = parse_command("export A=1\nB=2\nC='x y' env D=4 numactl -N 0 taskset -c 0-3 ./my-build -m m")
    assert command.env == {"A": "1", "C": "x y", "D": "4"}
    assert command.argv == ["numactl", "-N", "0", "taskset", "-c", "0-3", "./my-build", "-m", "m"]


def test_quoted_text_is_left_alone():
    command = parse_command("llama-cli -p \"it\u2019s \u201cok\u201d; a | b\" --temp -1 -r '$HOME'")
    assert command.args == ("-p", "it\u2019s \u201cok\u201d; a | b", "--temp", "-1", "-r", "$HOME")


def test_an_unquoted_pattern_is_read_whole_and_reported():
    pasted = read_pasted("llama-server -ot blk.(1|2).ffn=CPU -t 2; echo done")
    assert pasted.command.args == ("-ot", "blk.(1|2).ffn=CPU", "-t", "2")
    assert [finding.id for finding in pasted.findings] == ["unquoted-separator"]


def test_nothing_is_ever_run(tmp_path):
    mark = tmp_path / "ran"
    text = f"X=$(touch {mark})\nllama-server -m `touch {mark}` -t $(touch {mark}) -c $X; touch {mark}"
    assert len(read_pasted(text).unresolved) == 3
    with pytest.raises(InputError, match="not known"):
        parse_command(text)
    assert not mark.exists()


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ls -l",
        "llama-server -m 'a",
        "llama-server -t $(nproc",
        "llama-server\0",
        "A=xx\n" + "A=$A$A\n" * 40,
    ],
)
def test_what_is_not_a_command_is_refused(text):
    with pytest.raises(InputError):
        parse_command(text)


def test_an_endless_command_is_refused():
    with pytest.raises(InputError, match="words"):
        parse_command("llama-server" + " -t 1" * 600)


def test_huge_arithmetic_is_unknown():
    assert read_pasted("llama-server -c $((9**9**9**9)) -t $((1/0))").unresolved == {
        "$((9**9**9**9))",
        "$((1/0))",
    }


each_shell = pytest.mark.parametrize("shell", ["posix", "cmd", "powershell"])


@each_shell
@given(values=st.lists(st.text(" \t\"'\\$%^`&|;<>()*#~=,{}ab1\u00e9", max_size=8), max_size=4))
def test_a_written_command_reads_back(shell, values):
    args = tuple(word for value in values for word in ("--alias", value))
    command = Command("my dir/llama-server", args, env={"A": "x y"})
    assert read_pasted(write_command(command, shell), shell).command == command


@each_shell
@given(st.text(" \n\"'\\$%^`&|;<>(){}#~=-ma1\u201c\u2019\u00a0", max_size=40))
def test_any_text_is_read_or_refused(shell, text):
    try:
        assert read_pasted(f"llama-server {text}", shell).command.program
    except InputError as error:
        assert error.fix
