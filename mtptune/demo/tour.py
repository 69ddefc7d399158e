"""The demo: what it must fetch, and the short sweep that it runs."""

from mtptune.core.files import home
from mtptune.core.progress import Progress
from mtptune.demo.models import SAMPLES, is_ready, sample_model
from mtptune.flags.tables.settings import Settings
from mtptune.launch.builds.install import install_portable
from mtptune.launch.builds.registry import find_engine, list_engines
from mtptune.sweep.jobs.job import Job
from mtptune.sweep.jobs.prepare_sweep import prepare_sweep
from mtptune.sweep.jobs.request import Request
from mtptune.sweep.jobs.sweep_options import SweepOptions
from mtptune.sweep.measure.session import Limits

MODEL = "smollm2-360m"
DRAFTER = "smollm2-135m"
# Guesses: short answers, a small context and no long prompts, so that a slow build ends a whole search.
REQUEST = Request(Limits(budget_s=240), tokens=64, workload_names=("edit", "code", "prose"))
FIXED = Settings(ctx=1024)


def downloads(engine: str | None) -> list[str]:
    """What the demo is about to fetch, in words."""
    if engine:
        find_engine(engine)
    wanted = [] if engine or list_engines() else ["llama.cpp, from conda-forge"]
    missing = [SAMPLES[name] for name in (MODEL, DRAFTER) if not is_ready(name)]
    wanted += [f"{sample.repo}, from huggingface.co ({sample.download_mib:.0f} MiB)" for sample in missing]
    if not wanted:
        return ["The engine and the models are already here."]
    return [f"The demo will download into {home()}:", *(f"  {line}" for line in wanted)]


def prepare_demo(engine: str | None, progress: Progress) -> Job:
    if not engine and not list_engines():
        install_portable(progress)
    model, drafter = (sample_model(name, progress) for name in (MODEL, DRAFTER))
    return prepare_sweep(SweepOptions(model, [drafter], [engine] if engine else [], FIXED), REQUEST)
