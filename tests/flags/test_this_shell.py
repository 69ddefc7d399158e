"""Commands that are printed for the user to paste."""

import io
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from mtptune.check.readers.shell import parse_command
from mtptune.flags.commands import quoting
from mtptune.flags.commands.command import Command
from mtptune.flags.commands.quoting import for_this_shell, shell_of
from mtptune.report import terminal
from mtptune.report.document import CommandLine
from mtptune.report.wording import shell_line

COMMAND = Command(r"C:\my ai\llama-server.exe", ("-m", r"C:\m\a.gguf", "-ts", "39,10"), env={"GGML_A": "1"})
LINES = {
    "cmd": r'set "GGML_A=1" && "C:\my ai\llama-server.exe" -m C:\m\a.gguf -ts "39,10"',
    "powershell": r"$env:GGML_A = '1'; & 'C:\my ai\llama-server.exe' -m C:\m\a.gguf -ts '39,10'",
    "posix": r"GGML_A=1 'C:\my ai\llama-server.exe' -m 'C:\m\a.gguf' -ts 39,10",
}


def on_windows(patch, shell):
    marks = {"cmd": {"PROMPT": "$P$G"}, "powershell": {}, "posix": {"MSYSTEM": "MINGW64", "PROMPT": "$P$G"}}
    patch.setattr(quoting, "sys", SimpleNamespace(platform="win32"))
    patch.setattr(quoting, "os", SimpleNamespace(environ=marks[shell]))


def drawn(command):
    console = Console(file=io.StringIO())
    terminal.print_block(CommandLine("Winner", shell_line(command.argv, command.env)), console)
    return console.file.getvalue().splitlines()[1:]


@pytest.mark.parametrize("shell", LINES)
def test_each_windows_shell_gets_its_own_quoting_also_in_a_report(monkeypatch, shell):
    on_windows(monkeypatch, shell)
    assert [for_this_shell(COMMAND)] == drawn(COMMAND) == [LINES[shell]]


def test_a_prompt_variable_means_nothing_elsewhere():
    assert shell_of("linux", {"PROMPT": "%n"}) == "posix"


def test_a_percent_sign_is_neither_expanded_nor_doubled_at_the_prompt_of_cmd(monkeypatch):
    on_windows(monkeypatch, "cmd")
    assert for_this_shell(Command("s", ("a b%PATH%", ""))) == 's "a b"^%PATH^% ""'


def test_a_report_never_draws_control_characters(monkeypatch):
    on_windows(monkeypatch, "powershell")
    (line,) = drawn(Command("llama-server", ("-m", "a\x1b[2J\nb.gguf")))
    assert line.isprintable()


@given(st.sampled_from(list(LINES)), st.text("ab \\'\"&|;$^(),=%", min_size=1, max_size=10))
def test_the_shell_reads_the_same_words_back(shell, word):
    command = Command("llama-server", ("--alias", word, "-c", "1"))
    with pytest.MonkeyPatch.context() as patch:
        on_windows(patch, shell)
        assert parse_command(for_this_shell(command), shell).args == command.args
