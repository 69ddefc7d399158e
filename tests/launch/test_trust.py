"""What a typed command, pasted text and a run folder may each keep."""

import pytest

from mtptune.check.trial_launch import try_command
from mtptune.check.user_command import read_typed
from mtptune.flags.commands.command import Command
from mtptune.flags.tables.settings import Settings
from mtptune.launch.builds.engine import inspect_engine
from mtptune.launch.trust import PASTED, RUN_FOLDER, TYPED
from tests.support.fake_server import launches, write_fake_server
from tests.support.gguf_files import write_model

SOURCES = {"typed": TYPED, "pasted": PASTED, "run": RUN_FOLDER}


def keepers(keeps):
    return " ".join(name for name, source in SOURCES.items() if keeps(source))


@pytest.mark.parametrize(
    ("group", "kept_by"),
    [
        (("-t", "4"), "typed pasted run"),
        (("--brand-new",), "typed pasted run"),
        (("--draft-params", "-t 1"), "typed pasted run"),
        (("--alias", "mine"), "typed run"),
        (("--hf-token", "abc"), "run"),
        (("--rpc", "127.0.0.1:1"), "typed"),
        (("--draft-params", "-t 1 --rpc 127.0.0.1:1"), "typed"),
        (("--log_file=x",), "typed"),
        (("-hfd", "a/b"), "typed"),
        (("-dr", "a/b"), "typed"),
    ],
)
def test_only_a_typed_flag_may_reach_beyond_the_model(group, kept_by):
    assert keepers(lambda source: source.keeps_flag(group, "mainline")) == kept_by


@pytest.mark.parametrize(
    ("name", "value", "kept_by"),
    [
        ("MKL_NUM_THREADS", "4", "typed pasted run"),
        ("CUDA_VISIBLE_DEVICES", "0,1", "typed pasted run"),
        ("OMP_PLACES", "{0:4},{4:4}", "typed pasted run"),
        ("LLAMA_LOG_VERBOSITY", "0", "typed run"),
        ("LD_PRELOAD", "a.so", "typed"),
        ("GGML_BACKEND_PATH", "a", "typed"),
        ("GGML_CUDA_X", "/a", "typed"),
        ("LLAMA_ARG_RPC", "127.0.0.1:1", "typed"),
        ("LLAMA_API_KEY", "abc", "typed"),
        ("GGML_MY_PASSWORD", "abc", "typed"),
    ],
)
def test_only_a_typed_variable_may_do_more_than_tune(name, value, kept_by):
    assert keepers(lambda source: source.keeps_variable(name, value)) == kept_by


@pytest.mark.parametrize(
    ("wrapper", "kept_by"),
    [
        ("numactl --interleave=all", "typed pasted run"),
        ("/usr/bin/taskset -c 0-3", "typed pasted run"),
        ("/opt/mine/numactl -l", "typed"),
        ("numactl --file=x", ""),
        ("sudo", ""),
    ],
)
def test_a_wrapper_may_only_place_the_server(wrapper, kept_by):
    assert keepers(lambda source: source.keeps_wrapper(tuple(wrapper.split()))) == kept_by


@pytest.fixture
def model(tmp_path):
    write_model(path := tmp_path / "m.gguf")
    return path


def test_a_trial_launch_says_that_it_left_out_rpc(tmp_path, model):
    engine = inspect_engine(write_fake_server(tmp_path / "llama-server"))
    pasted = Command("llama-server", ("-m", str(model), "--rpc", "127.0.0.1:1"), env={"MKL_NUM_THREADS": "4"})
    evidence = try_command(pasted, Settings(), engine, tmp_path / "log")
    (note,) = (finding for finding in evidence.findings if finding.id == "left-out-of-trial")
    assert "left out --rpc:" in note.message
    assert "this machine alone" in note.fix
    assert "--rpc" not in launches(engine.path)[-1]["args"]


def test_a_typed_command_keeps_rpc_and_its_variables_but_shows_no_secret(tmp_path, model):
    program = write_fake_server(tmp_path / "llama-server")
    program.write_text(program.read_text().replace("--metrics", "--metrics --rpc=LIST --hf-token=TOKEN", 1))
    text = f"OMP_NUM_THREADS=2 MINE=/a HF_TOKEN=abc {program} -m {model} --rpc 127.0.0.1:1 --hf-token abc"
    command = read_typed(text, "posix").command
    assert command.args == ("-m", str(model), "--rpc", "127.0.0.1:1")
    assert command.env == {"OMP_NUM_THREADS": "2"}
    assert command.private_env == {"MINE": "/a", "HF_TOKEN": "abc"}
