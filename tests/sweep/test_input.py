"""The files and options that users type."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from mtptune.core.errors import InputError
from mtptune.core.units import parse_counts, parse_mib, parse_seconds
from mtptune.flags.tables.settings import Settings
from mtptune.sweep.jobs.grid_file import read_grid
from mtptune.sweep.strategies.grid import Grid
from mtptune.sweep.workloads.prompt_files.reading import read_prompts
from mtptune.sweep.workloads.prompt_sets import Own
from tests.support.fake_server import launches
from tests.support.gguf_files import write_model, write_split
from tests.support.sweeps import write_grid

SAVED_AS = st.tuples(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(["\n", "\r\n", "\n\n \n"])
)


def saved(folder, name, text, how=("utf-8", "\n")):
    (folder / name).write_bytes(text.replace("\n", how[1]).encode(how[0]))
    return folder / name


@given(st.integers(1, 30))
def test_own_prompts_are_held_out_when_there_are_enough(tmp_path_factory, count):
    path = saved(tmp_path_factory.getbasetemp(), "p.txt", "\n".join(f"question {n}" for n in range(count)))
    own = Own(read_prompts(path).prompts, split=True)
    searched, fresh = ({p for n in range(20) for p in own.prompts(n, fresh=f)} for f in (False, True))
    assert own.holds_out == (count >= 6) == (not searched & fresh)
    one_process = [prompt for n in range(own.distinct_sets) for prompt in own.prompts(5 + n, fresh=False)]
    assert len(set(one_process)) == len(one_process)


GRIDS = st.fixed_dictionaries(
    {"threads": st.lists(st.integers(1, 64), min_size=1, max_size=4, unique=True)},
    optional={"repack": st.just([True, False]), "spec": st.just(["none", "ngram+draft"])},
)


@given(GRIDS, SAVED_AS, st.booleans())
def test_grids_survive_any_way_of_saving(tmp_path_factory, grid, how, flow):
    text = yaml.safe_dump(grid, default_flow_style=flow, sort_keys=False)
    assert read_grid(saved(tmp_path_factory.getbasetemp(), "g.yaml", text, how)) == grid


def test_a_grid_as_people_type_it(tmp_path):
    text = "Threads: 4, 8\nflash-attn: [on, off]\nspec: [off, mtp, none]\nctx: 4096\nmmap:\n\t- default\n"
    assert read_grid(write_grid(tmp_path, text)) == {
        "threads": [4, 8],
        "flash_attn": [True, False],
        "spec": ["none", "mtp"],
        "ctx": [4096],
        "mmap": [None],
    }


@given(st.integers(0, 99), st.integers(1, 59))
def test_durations(hours, minutes):
    assert parse_seconds(f"{hours}h{minutes}m") == parse_seconds(f"{hours * 60 + minutes} min")
    assert parse_seconds(f"{minutes}m") == parse_seconds(str(minutes * 60)) == minutes * 60


@given(st.text("019.,hmsGB -e", max_size=8), st.sampled_from([parse_seconds, parse_mib, parse_counts]))
def test_any_option_text_is_a_positive_value_or_a_message(text, parse):
    try:
        value = parse(text)
    except InputError as error:
        assert text in error.cause
    else:
        assert min(value if isinstance(value, tuple) else [value]) > 0


def test_sizes_and_counts():
    assert (parse_mib("7.5G"), parse_mib("512 MiB"), parse_counts("4,1, 2")) == (7680, 512, (1, 2, 4))


def bad_cases(folder, model):
    (folder / "text.gguf").write_text("<html>not found</html>")
    (folder / "cut.gguf").write_bytes(model.read_bytes()[:-100])
    (folder / "split").mkdir()
    write_split(folder / "split", 2)
    first, second = sorted((folder / "split").iterdir())
    second.unlink()
    (folder / "broken").write_bytes(b"\x7fELF")
    (folder / "broken").chmod(0o755)
    grid = write_grid(folder, "threads: [1]\nthreds: [2]\n")
    return [
        ([folder / "none.gguf"], "none.gguf"),
        ([folder / "text.gguf"], "GGUF"),
        ([folder / "cut.gguf"], "cut.gguf"),
        ([first], second.name),
        ([model, "--draft", write_model(folder / "other.gguf", vocab=900)], "vocabulary"),
        ([model, "--engine", folder / "broken"], "broken"),
        ([model, "--grid", grid], "line 2: There is no setting 'threds'. Did you mean 'threads'?"),
        ([model, "--budget", "soon"], "not a length of time"),
        ([model, "--set", "threads=many"], "threads cannot be"),
        ([model, "--set", "spec=draft"], "--draft"),
        ([model, "--workload", "poem"], "no built-in workload"),
        ([model, "--tokens", 9000], "do not fit"),
        ([model, "--compare-drafter"], "no drafter"),
        ([model, "--baseline", f"numactl --file=x llama-server -m {model}"], "numactl"),
        ([], "no model"),
    ]


def test_bad_input_gets_one_message_before_anything_starts(cli, fake, model, tmp_path):
    server = fake()
    for args, complaint in bad_cases(tmp_path, model):
        outcome = cli("sweep", "--engine", server, "-o", tmp_path / "run", *args)
        assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1), args
        assert complaint in outcome.err
    assert not (tmp_path / "run").exists()
    assert not launches(server)


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("ctx: 16,384", [16384]),
        ("ctx: [8,192, 16,384]", [8192, 16384]),
        ("ctx: 8k, 32K,1M", [8192, 32768, 1048576]),
        ("ctx: [128,000, 262,144, 1,048,576]", [128000, 262144, 1048576]),
        ("ctx: [512,768,4096]", [512, 768, 4096]),
        ("ctx:\n- 16,384\n- 1.5k", [16384, 1536]),
        ("ctx: 16.384", [16384]),
        ("ubatch: [64,128,256,512]", [64, 128, 256, 512]),
        ("ubatch: 64,512", [64, 512]),
        ("batch: [512,1,024, 2,048]", [512, 1024, 2048]),
        ("threads: 4,128", [4, 128]),
        ("tensor_split: 3,1", ["3,1"]),
        ("tensor_split: [3, 1]", ["3,1"]),
        ("tensor_split: [3,1, 1,1]", ["3,1", "1,1"]),
        ('tensor_split: ["3,1", 0.4/0.6, [1, 2]]', ["3,1", "0.4,0.6", "1,2"]),
    ],
)
def test_sizes_in_a_grid_read_as_people_mean_them(tmp_path, line, values):
    assert list(read_grid(saved(tmp_path, "grid.yaml", line)).values()) == [values]


@given(st.lists(st.integers(1, 1024).map(lambda k: k * 1024), min_size=1, max_size=4, unique=True), st.data())
def test_any_contexts_read_back_however_they_are_written(tmp_path_factory, sizes, data):
    words = [data.draw(st.sampled_from([str(n), f"{n:,}", f"{n // 1024}k"])) for n in sizes]
    line = data.draw(st.sampled_from(["ctx: {}", "ctx: [{}]"])).format(", ".join(words))
    assert read_grid(saved(tmp_path_factory.getbasetemp(), "g.yaml", line)) == {"ctx": sizes}
    assert Settings.from_assignments([f"ctx={words[0]}"]).ctx == sizes[0]


@pytest.mark.parametrize(
    "args",
    [
        ("flags", "m", "--draft", "a", "--draft", "b"),
        ("sweep", "m", "-o", "a", "--out", "b"),
        ("bench", "c", "--engine", "a", "--engine=b"),
        ("flags", "m", "--set", "ctx=1k", "--set", "ctx=2k"),
        ("bench", "c", "--sampling", "temp=1", "--sampling", "temperature=0"),
    ],
)
def test_a_repeated_value_is_refused_not_dropped(cli, args):
    outcome = cli(*args)
    assert (outcome.code, outcome.err.count("\n"), "Keep one of them." in outcome.err) == (2, 1, True)


def test_the_plan_of_a_huge_grid_builds_no_point_of_it(cli, fake, model, tmp_path, monkeypatch):
    monkeypatch.delattr(Grid, "configs")
    grid = saved(tmp_path, "g.yaml", f"threads: {list(range(1, 101))}\nbatch_threads: {list(range(1, 101))}")
    plan = cli("sweep", model, "--engine", fake(), "--grid", grid, "--dry-run", "--json").json
    assert "up to 10000 configurations" in plan["steps"][0]["tries"]
