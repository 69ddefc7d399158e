"""mtptune probe"""

from pathlib import Path
from typing import Annotated

import typer

from mtptune.cli.options import Json


def command(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Also save the profile as YAML.")
    ] = None,
    measure: Annotated[
        bool, typer.Option("--measure/--no-measure", help="Measure memory bandwidth, which takes seconds.")
    ] = True,
    root: Annotated[
        Path | None,
        typer.Option(
            "--root", metavar="DIR", help="Describe the machine whose /sys and /proc are copied here."
        ),
    ] = None,
    dmidecode: Annotated[
        Path | None,
        typer.Option(
            "--dmidecode", metavar="FILE", help="Take the DIMMs from saved dmidecode or udev output."
        ),
    ] = None,
    nvidia_smi: Annotated[
        Path | None,
        typer.Option(
            "--nvidia-smi", metavar="FILE", help="Take the GPUs from saved nvidia-smi or rocm-smi output."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Describe this machine, and what holds it back."""
    from mtptune.cli.output import err, print_json, print_line
    from mtptune.cli.profile_view import print_profile
    from mtptune.probe.machine import probe_machine, remember
    from mtptune.probe.profiles import results_to_keep, save_profile

    results = results_to_keep(output) if output else []
    profile = probe_machine(measure=measure, root=root, dmidecode=dmidecode, nvidia_smi=nvidia_smi)
    if not (root or dmidecode or nvidia_smi):
        remember(profile)
    profile = profile.model_copy(update={"results": results})
    if output:
        save_profile(profile, output)
    if as_json:
        print_json(profile.to_json())
    else:
        print_profile(profile)
    if output:
        print_line(f"Saved the profile to {output}", console=err)
