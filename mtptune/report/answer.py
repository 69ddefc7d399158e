"""The top of a report: what to run, what it gains, and how sure that is."""

from mtptune.core.findings import Finding
from mtptune.report import wording as say
from mtptune.report.document import Block, CommandLine, Notices, Paragraph, Section, aside, section
from mtptune.report.view import View, name_of
from mtptune.sweep.result import Entry, Result


def answer(view: View) -> Section | None:
    result = view.run.result
    blocks = _concluded(view, result) if result else _so_far(view)
    fix = "The report shows what could be read."
    damage = [Finding("damaged-run", "warning", text, fix) for text in view.run.damage]
    findings = sorted(result.findings if result else [], key=lambda f: f.severity != "error")
    # A warning about the measurement belongs beside the figure that it puts in doubt.
    urgent = damage + [finding for finding in findings if finding.severity != "note"]
    return section("", *blocks, Notices(urgent) if urgent else None)


def command(caption: str, configuration: Entry) -> CommandLine | None:
    """None for a server that was already running, whose command is not known."""
    line = say.shell_line(configuration.argv, configuration.env)
    return CommandLine(caption, line) if configuration.argv else None


def _concluded(view: View, result: Result) -> list[Block | None]:
    if view.winner:
        blocks = _shortened(view, result) if result.kind == "ablate" else _won(view, result)
    elif result.kind == "bench" and not result.comparisons and len(view.by_config) <= 1:
        blocks = _timed_alone(result.baseline)
    else:
        blocks = _kept(view, result)
    tested = result.context_tested_tokens
    return [*blocks, aside(f"It also answered a prompt of {tested:,} tokens." if tested else None)]


def _won(view: View, result: Result) -> list[Block | None]:
    best = result.best
    if best.gain is None:
        headline = Paragraph(
            "This command works, but it could not be compared with the baseline.", "headline"
        )
    elif best.verdict == "faster":
        headline = Paragraph(f"{say.gain_phrase(best)} the {view.goal} of the baseline.", "success")
    else:
        text = (
            f"{say.verdict(best.verdict).capitalize()}: {say.gain_phrase(best)} the baseline's {view.goal}."
        )
        headline = Paragraph(text, "headline")
    return [
        headline,
        command(f"Recommended: {name_of(best)}", best),
        _speeds(best, result.baseline),
        aside(_proof(best)),
        command("Baseline", result.baseline),
    ]


def _shortened(view: View, result: Result) -> list[Block | None]:
    best = result.best
    dropped = sum(not flag.kept for flag in result.flags)
    without = f"Without {dropped} of its {say.count(len(result.flags), 'flag')}" if dropped else "Shortened"
    outcome = {
        "faster": "is faster",
        "no_difference": "shows no measurable difference",
        "slower": "is slower",
    }
    text = f"{without}, the command {outcome.get(best.verdict, 'is not confirmed to be as fast')}"
    figure = f": {say.gain_phrase(best)} the {view.goal}." if best.gain is not None else "."
    return [
        Paragraph(text + figure, "success" if best.verdict in ("faster", "no_difference") else "headline"),
        command("Shortest command", best),
        _speeds(best, result.baseline),
        aside(_proof(best)),
        command("Baseline", result.baseline),
    ]


def _kept(view: View, result: Result) -> list[Block | None]:
    rivals = [one for one in result.comparisons if one.config != view.baseline and one.gain is not None]
    closest = max((r for r in rivals if r.verdict != "failed"), key=lambda r: r.gain or 0, default=None)
    if result.kind == "ablate":
        headline = "No shorter command was shown to be as fast: keep this one."
    else:
        reasons = {"no_difference": "No measurable difference", "slower": "The alternatives are slower"}
        reason = reasons.get(closest.verdict if closest else "", "Nothing was confirmed to be better")
        headline = f"{reason}: keep the baseline."
    challenger = closest and Paragraph(
        f"The closest challenger, {name_of(closest)}, had {say.gain_phrase(closest)} "
        f"the baseline's {view.goal}."
    )
    return [
        Paragraph(headline, "headline"),
        command("Baseline", result.baseline),
        challenger,
        _speeds(result.baseline),
        aside(closest and _proof(closest)),
    ]


def _timed_alone(only: Entry) -> list[Block | None]:
    interval = say.span(only.decode_tps_low, only.decode_tps_high)
    certainty = f"95% interval {interval}" if interval else "too few launches for an interval"
    text = f"Decodes {say.amount(only.decode_tps)} tokens per second ({certainty})."
    return [
        Paragraph(text if only.decode_tps else "Nothing could be timed.", "headline"),
        command("Command", only),
        _speeds(only),
    ]


def _so_far(view: View) -> list[Block | None]:
    if view.status == "unfinished":
        headline = "This run has not finished, so nothing is confirmed yet."
        next_step = "If it has stopped, repeat the command that started it to resume."
    else:
        headline = "This run's result cannot be read, so nothing here is confirmed."
        next_step = "Repeat the command that started it to write the result again from the samples."
    leader, baseline = view.leader, view.find(view.baseline)
    if leader is None:
        return [
            Paragraph(headline, "headline"),
            Paragraph("No configuration has a valid timing."),
            aside(next_step),
        ]
    against = baseline.entry if baseline and baseline is not leader else None
    return [
        Paragraph(headline, "headline"),
        command(f"Best so far, unconfirmed: {leader.name}", leader.entry),
        _speeds(leader.entry, against),
        aside("The best of many noisy trials tends to look better than it is.", next_step),
    ]


def _proof(configuration: Entry) -> str | None:
    if configuration.gain is None or not configuration.rounds:
        return None
    return f"The gain comes from {say.count(configuration.rounds, 'round')} of paired runs on fresh prompts."


def _speeds(shown: Entry, baseline: Entry | None = None) -> Paragraph | None:
    measures = [
        ("decode", "decode_tps", " tok/s"),
        ("prefill", "prefill_tps", " tok/s"),
        ("first token", "ttft_ms", " ms"),
        ("energy", "tokens_per_joule", " tok/J"),
        ("VRAM", "vram_mib", " MiB"),
        ("RAM", "rss_mib", " MiB"),
    ]
    parts = []
    for name, field, unit in measures:
        if (value := getattr(shown, field)) is not None:
            before = getattr(baseline, field, None)
            against = "" if before is None else f" (baseline {say.amount(before)})"
            parts.append(f"{name} {say.amount(value)}{unit}{against}")
    text = ", ".join(parts)
    return Paragraph(f"{text[0].upper()}{text[1:]}.") if parts else None
