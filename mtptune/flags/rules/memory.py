"""Trouble with memory: what does not fit, what cannot be locked, and how much context a request gets."""

from collections.abc import Iterator

from mtptune.core.findings import Finding
from mtptune.flags.capabilities import of_dialect
from mtptune.flags.predict.memory import Memory, estimate_memory
from mtptune.flags.predict.situation import Situation
from mtptune.flags.setup import VRAM_RESERVE_MIB, lock_limit_mib, offload_gpus, size_text
from mtptune.flags.with_defaults import extra_values, has_extra

_WORTH_SAYING_MIB = 1024


def _lock(case: Situation) -> Iterator[Finding]:
    limit = lock_limit_mib(case.profile) if case.profile else None
    if not case.settings.mlock or limit is None:
        return
    # Without the file, only a limit too small for any model is certain.
    needed = case.memory.host_weights_mib if case.memory else None
    if limit < (64 if needed is None else needed):
        weights = "the weights" if needed is None else f"the {size_text(needed)} of weights in RAM"
        yield Finding(
            "mlock-limit",
            "warning",
            f"The locked-memory limit of {size_text(limit)} is below {weights}. "
            "mlock will fail with one warning, and the server will run unlocked.",
            "Raise it: `ulimit -l unlimited`, LimitMEMLOCK=infinity in systemd, "
            "or --ulimit memlock=-1 in Docker.",
        )


def _vram(case: Situation) -> Iterator[Finding]:
    memory, settings = case.memory, case.settings
    if not memory or memory.fits_vram is not False:
        return
    # Left to itself, mainline fits the model to the free VRAM; ik does so when asked.
    by_hand = (
        settings.gpu_layers is not None
        or settings.cpu_moe
        or extra_values(settings, "-ot", "--override-tensor")
    )
    fit_off = "off" in extra_values(settings, "-fit", "--fit")
    if has_extra(settings, "--fit") if case.ik else not (by_hand or fit_off):
        return
    total = sum(gpu.vram_mib or 0 for gpu in offload_gpus(case.profile, case.caps))
    needs = f"This needs about {size_text(memory.known_vram_mib)} of the {size_text(total)} of VRAM"
    move = "Raise cpu_moe" if case.model and case.model.is_moe else "Lower gpu_layers"
    fix = f"{move}, or reduce ctx or ubatch."
    if memory.known_vram_mib > total:
        yield Finding("vram-short", "error", f"{needs}, so the load will run out of memory.", fix)
    else:
        yield Finding(
            "vram-reserve",
            "warning",
            f"{needs}, leaving under {size_text(VRAM_RESERVE_MIB)} a card. "
            "It may load and then fail on a long prompt.",
            fix,
        )


def _ram(case: Situation) -> Iterator[Finding]:
    memory = case.memory
    if not memory or not case.profile or memory.ram_budget_mib is None:
        return
    needed = memory.known_ram_mib + (memory.known_vram_mib if memory.unified else 0)
    free_gib = case.profile.memory.available_gib
    if memory.fits_ram is False:
        yield _ram_short(case, memory, needed, memory.ram_budget_mib)
    elif free_gib is not None and needed > 1024 * free_gib:
        message = f"This needs about {size_text(needed)} of RAM, and {size_text(1024 * free_gib)} was free."
        yield Finding("ram-in-use", "warning", message, "Close other programs first.")


def _ram_short(case: Situation, memory: Memory, needed: float, budget: float) -> Finding:
    needs = f"about {size_text(needed)} of RAM, and the machine can spare {size_text(budget)}"
    if case.run.repack and case.repacks:
        how = "turns mmap off" if case.ik else "keeps a second copy of the weights"
        message = f"Repacking {how}, and repacked weights cannot be paged out. This needs {needs}."
        return Finding("repack-memory", "warning", message, "Set repack=off.")
    pageable = 0 if case.settings.mlock else memory.host_weights_mib - memory.private_mib
    if needed - pageable > budget:
        message = (
            f"This needs {needs}. Too little of it can be paged out, so expect swapping or a killed server."
        )
        return Finding(
            "ram-short", "warning", message, "Use mmap without mlock, a smaller ctx or a smaller file."
        )
    message = (
        f"This needs {needs}. Weights will be read from disk while decoding, far below the estimated speed."
    )
    return Finding("ram-short", "warning", message, "Use a smaller quantisation.")


def _repack_beside_gpu(case: Situation) -> Iterator[Finding]:
    if not (case.ik and case.settings.repack and case.on_gpu):
        return
    if case.placement and case.placement.gpu:
        converts = case.repacks
    else:
        converts = bool(case.settings.cpu_moe or extra_values(case.settings, "-ot", "--override-tensor"))
    if converts:
        yield Finding(
            "repack-with-gpu",
            "warning",
            "Repacked weights stay on the CPU for large batches that the GPU would take. "
            "Decoding may gain while prompts slow down, the more so at a large ubatch.",
            "Sweep repack together with ubatch, and compare prompt and decode speed separately.",
        )


def _cache(case: Situation) -> Iterator[Finding]:
    model, memory, settings = case.model, case.memory, case.settings
    if model and memory and memory.kv_mib is None:
        message = (
            f"The KV cache size is unknown: there is no rule for this {model.arch} model with these settings."
        )
        yield Finding(
            "kv-size-unknown", "note", message, "`mtptune check --run` reads the real size from the log."
        )
    if settings.ctx is None and (not model or (case.run.ctx or 0) > 8192):
        length = f" of {case.run.ctx:,} tokens" if case.run.ctx else ""
        size = f", with {size_text(memory.kv_mib)} of KV cache" if memory and memory.kv_mib else ""
        shrinks = "" if case.ik else " Mainline may shrink it to fit free VRAM, so launches can differ."
        large = memory and (memory.kv_mib or 0) > _WORTH_SAYING_MIB
        message = f"No context size is given, so the engine takes the training length{length}{size}.{shrinks}"
        yield Finding(
            "ctx-unset", "warning" if large else "note", message, "Pass -c with the length you need."
        )
    if model and memory and memory.kv_mib and case.ik and model.is_sliding:
        mainline = estimate_memory(
            model, settings.replace(slots=case.run.slots), None, of_dialect("mainline")
        )
        if mainline.kv_mib and memory.kv_mib - mainline.kv_mib > _WORTH_SAYING_MIB:
            yield Finding(
                "sliding-window-full-size",
                "note",
                f"ik gives sliding-window layers the whole context: {size_text(memory.kv_mib)} of KV cache, "
                f"where mainline takes {size_text(mainline.kv_mib)}.",
                "If memory is short, reduce ctx or use mainline.",
            )


def _context(case: Situation) -> Iterator[Finding]:
    run, each = case.run, case.run.ctx_per_request
    if run.slots > 1 and run.shared_cache:
        pool = f"{run.ctx:,} tokens" if run.ctx else "context"
        count = f"{run.slots} slots" + (", mainline's default," if case.settings.slots is None else "")
        message = f"{count} share one pool of {pool}. When it fills, every running request fails."
        yield Finding("slots-share-context", "note", message, "For one user, pass -np 1.")
    elif run.slots > 1:
        gets = f"{each:,} of the {run.ctx:,} tokens" if each is not None else f"1/{run.slots} of it"
        message = f"{run.slots} slots divide the context, so each request gets {gets}."
        yield Finding("slots-divide-context", "warning", message, "For one user, pass -np 1.")
    trained = case.model.context_length if case.model else None
    if trained and each and each > trained and not has_extra(case.settings, "--rope-scaling", "--rope-scale"):
        message = f"Each request gets {each:,} tokens, and the model was trained on {trained:,}."
        yield Finding(
            "ctx-beyond-training", "warning", message, "Expect poor output past that length, or lower ctx."
        )


CHECKS = (_lock, _vram, _ram, _repack_beside_gpu, _cache, _context)
