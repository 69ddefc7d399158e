import os

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from mtptune.core.errors import InputError, MtptuneError
from mtptune.core.files import write_atomic
from mtptune.core.printable import printable
from mtptune.core.text import decode, read_lines, read_text
from mtptune.core.yamlfile import read_yaml

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
LOG_LINE = "llama_model_loader: loaded meta data\n"


@given(st.text("abc é€ж\n", max_size=30), st.sampled_from(ENCODINGS), st.sampled_from(["\n", "\r\n", "\r"]))
def test_text_reads_the_same_however_it_was_saved(text, encoding, newline):
    text = f"a line of plain words\n{text}"
    assert decode(text.replace("\n", newline).encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("lines_before", [0, 20_000])
@pytest.mark.parametrize("end", [b"", b"\x1a", b"\0" * 512], ids=["plain", "dos", "padded"])
def test_accents_are_kept_wherever_they_first_appear(encoding, lines_before, end):
    text = LOG_LINE * lines_before + "café crème\n"
    assert decode(text.encode(encoding) + end) == text


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_powershell_log_that_is_cut_short_still_reads(tmp_path, encoding):
    (tmp_path / "log").write_bytes((LOG_LINE * 3).encode(encoding)[:-1])
    assert "".join(read_lines(tmp_path / "log", "log")).startswith(LOG_LINE * 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_one_torn_character_spoils_nothing_else_in_a_log(tmp_path, encoding):
    (tmp_path / "log").write_bytes("café\n".encode(encoding) + b"\xe2\x96\n" + LOG_LINE.encode())
    assert "".join(read_lines(tmp_path / "log", "log")) == f"café\n\ufffd\n{LOG_LINE}"


@pytest.mark.parametrize(
    "text",
    [
        "gpus:\n- name: a\n- # second card\n  vram_mib: 8192\n",
        "notes: |\n  $ make\n  \tindented\n  8\xa0GB\n",
        'name: "\xa0a\n  $ b"\n',
        "name: RTX\xa04060\n",
    ],
)
@pytest.mark.parametrize("around", ["{}", "```yaml\n{}```\n", "me@box:~$ cat f.yaml\n{}me@box:~$ "])
def test_valid_yaml_is_never_altered(tmp_path, text, around):
    (tmp_path / "f.yaml").write_text(around.format(text), "utf-8")
    assert read_yaml(tmp_path / "f.yaml", "profile").data == yaml.safe_load(text)


@pytest.mark.parametrize(
    "text",
    [
        "cpu:\n\xa0\xa0cores: 4\n",
        "cpu:\n\xa0 cores: 4\n",
        "cpu:\n  cores:\xa04\n",
        "cpu:\xa0{cores:\xa04}\n",
        "cpu:\n  cores: 4\xa0\n",
        "cpu:\n  cores: 4\xa0# all\n",
        "me@box: ~$ cat f.yaml\ncpu:\n  cores: 4\n",
        "box# cat f.yaml\ncpu:\n\tcores: 4\n",
    ],
)
def test_pasted_text_is_cleaned_even_where_it_happens_to_parse(tmp_path, text):
    (tmp_path / "f.yaml").write_text(text, "utf-8")
    assert read_yaml(tmp_path / "f.yaml", "profile").data == {"cpu": {"cores": 4}}


@pytest.mark.parametrize("zeros", [5, 100, 4099])
def test_zeros_that_a_crash_left_do_not_hide_the_lines_around_them(zeros):
    text = LOG_LINE * 3 + "\0" * zeros + LOG_LINE
    assert decode(text.encode()) == text


def test_a_missing_or_huge_file_is_named(tmp_path):
    with pytest.raises(InputError, match="Cannot read the grid file"):
        read_text(tmp_path / "none", "grid file")
    (tmp_path / "big").write_bytes(b"x" * 11)
    with pytest.raises(InputError, match="larger than"):
        read_text(tmp_path / "big", "grid file", max_bytes=10)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("a: 1\nb: [2\n", "line 3: not valid YAML"),
        ("a: 1\nb: 2\na: 3\n", "line 3: 'a' is given twice"),
        ("[" * 50, "nests deeper"),
        ("a: &a [*a]\n", "more than 100,000"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)),
            "more than",
        ),
        ("a: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
        ("a: 2026-13-45\n", "not valid YAML"),
    ],
)
def test_bad_yaml_gets_one_message(tmp_path, text, complaint):
    (tmp_path / "f.yaml").write_text(text)
    with pytest.raises(InputError, match=complaint):
        read_yaml(tmp_path / "f.yaml", "grid file")


@given(st.text("ab1 :-[]{},&*!#'\"\n\t?|", max_size=40))
def test_any_text_is_yaml_or_a_message(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(text)
    try:
        data = read_yaml(path, "file").data
    except InputError as error:
        assert str(path) in error.cause
    else:
        assert yaml.safe_load(yaml.safe_dump(data)) == data


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "result.json"
    write_atomic(path, "old")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(MtptuneError, match="No space left"):
        write_atomic(path, "new")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("result.json", "old")]


def test_control_characters_are_spelled_out():
    assert printable("a\x1b[2Jb\u202ec\nd") == "a\\x1b[2Jb\\u202ec\nd"
