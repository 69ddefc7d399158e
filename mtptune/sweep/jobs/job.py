"""One run from start to end: open its folder, let its strategy work, and write what it found."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mtptune.core.errors import MtptuneError
from mtptune.core.files import write_atomic
from mtptune.core.findings import Finding
from mtptune.core.progress import Progress, silent
from mtptune.launch.server.client import Client
from mtptune.probe.profile import Profile
from mtptune.sweep.jobs.request import Request
from mtptune.sweep.measure.dispatcher import Hosts
from mtptune.sweep.measure.plan import Strategy
from mtptune.sweep.measure.runner import ServerRunner
from mtptune.sweep.measure.session import Session
from mtptune.sweep.runs.draft_curve import curves
from mtptune.sweep.runs.folder import RESULT, Run, read_samples, to_json
from mtptune.sweep.runs.header import Header
from mtptune.sweep.runs.result import Result
from mtptune.sweep.runs.store import open_store
from mtptune.sweep.runs.tables import write_tables
from mtptune.sweep.samples.objective import Metric
from mtptune.sweep.steps.noise_warnings import doubts, trade_offs
from mtptune.sweep.workloads.prompt_sets import Workloads

MakeStrategy = Callable[[Profile], Strategy]


@dataclass(frozen=True)
class Job:
    header: Header
    request: Request
    workloads: Workloads
    strategy: MakeStrategy  # of a profile, because a resumed run plans with the one it began with
    findings: Sequence[Finding] = ()
    sampling: Mapping[str, Any] = field(default_factory=dict)
    remote: Client | None = None
    estimated_tps: float | None = None


def execute(job: Job, folder: Path, progress: Progress = silent, hosts: Hosts | None = None) -> Run:
    """On this machine, unless `hosts` are given."""
    with open_store(folder, job.header) as store:
        if store.earlier:
            progress(f"Resuming: {len(store.earlier)} samples are already in {folder}", None)
        session = Session(
            hosts or ServerRunner(folder / "logs", job.request.tokens, job.sampling, job.remote),
            job.workloads,
            Metric(job.request.objective, job.request.tokens),
            job.request.limits,
            earlier=store.earlier,
            append=store.append,
            progress=progress,
        )
        try:
            found = job.strategy(store.header.profile).run(session)
        except BaseException:
            with suppress(MtptuneError):  # the disk may be full, and that error is the one to show
                write_tables(folder, read_samples(folder)[0])
            raise
        samples, damage = read_samples(folder)
        findings = [*job.findings, *session.findings, *(hosts.findings if hosts else ())]
        findings += doubts(samples, store.header.profile.cpu.threads)
        result: Result = found.model_copy(
            update={
                "kind": job.header.kind,
                "objective": job.request.objective,
                "speculation": curves(samples),
                "launches": 0 if job.remote else len({sample.launch for sample in samples} - {None}),
                "seconds": round(sum(sample.seconds for sample in samples), 1),
                "findings": list(dict.fromkeys([*findings, *trade_offs(found)])),
            }
        )
        write_tables(folder, samples)
        write_atomic(folder / RESULT, to_json(result, indent=2))
        return Run(folder, store.header, samples, result, damage)
