"""A compose file with one service, on the engine's own image."""

import re
from pathlib import Path
from typing import Any

from mtptune.core.findings import Finding
from mtptune.flags.commands.paths import names_file
from mtptune.launch.server.address import LOOPBACK
from mtptune.launch.server.serve import DEFAULT_PORT
from mtptune.report.exports.job import Body, Job, yaml_text

_USAGE = ["Start it with: docker compose -f FILE up -d"]


def write(job: Job) -> Body:
    winner, folders, words = job.winner, dict[Path, str](), []
    for flag, *values in job.own_server_flags()[:-1]:
        if names_file(flag) and values and (path := Path(values[0])).is_absolute():
            # A hub cache's files are links into a sibling folder.
            root = next((up.parent for up in path.parents if up.name == "snapshots"), path.parent)
            inside = folders.setdefault(root, f"/models{len(folders) or ''}")
            values[0] = f"{inside}/{path.relative_to(root).as_posix()}"
        words += [flag, *values]
    vendors = {gpu.vendor for gpu in winner.header.profile.gpus} if winner.header else set()
    uses_cuda, host = "nvidia" in vendors and bool(winner.entry.vram_mib), job.host or LOOPBACK
    service: dict[str, Any] = {
        "image": winner.caps.traits.images["cuda" if uses_cuda else "cpu"],
        "command": [*words, "--host", "0.0.0.0", "--port", str(DEFAULT_PORT)],
        "ports": [f"{f'[{host}]' if ':' in host else host}:{job.port or DEFAULT_PORT}:{DEFAULT_PORT}"],
        "volumes": [
            {"type": "bind", "source": str(root), "target": inside, "read_only": True}
            for root, inside in folders.items()
        ],
        "restart": "unless-stopped",
    }
    if winner.command.env:
        service["environment"] = dict(winner.command.env)
    if job.locks_memory:
        service["ulimits"] = {"memlock": -1}
    if uses_cuda:
        device = {"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}
        service["deploy"] = {"resources": {"reservations": {"devices": [device]}}}
    name = re.sub(r"[^\w.-]+", "-", job.name, flags=re.ASCII).lower()
    text = yaml_text({"services": {name: service}}).replace("$", "$$")
    return Body(
        [text], _findings(job, str(service["image"]), lacks_gpu=bool(vendors) and not uses_cuda), _USAGE
    )


def _findings(job: Job, image: str, *, lacks_gpu: bool) -> list[Finding]:
    message = f"The settings were measured on a local build, not on {image}."
    fix = "This image uses no GPU; choose the one for yours." if lacks_gpu else "See that it takes the flags."
    findings = [Finding("measured-elsewhere", "warning", message, fix)]
    if prefix := job.winner.command.prefix:
        message = f"The image cannot run `{' '.join(prefix)}`, which was part of the measured command."
        findings.append(
            Finding("export-lacks-prefix", "warning", message, "Use --format systemd to keep it.")
        )
    return findings
