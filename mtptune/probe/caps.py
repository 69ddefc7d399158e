"""The machine as a plan should see it under --max-vram and --max-ram."""

from mtptune.probe.profile import Profile


def capped(profile: Profile, vram_mib: float | None, ram_mib: float | None) -> Profile:
    total_mib = sum(gpu.vram_mib or 0 for gpu in profile.gpus)
    share = min(1, vram_mib / total_mib) if vram_mib and total_mib else 1
    gpus = []
    for gpu in profile.gpus:
        cap_mib = int((gpu.vram_mib or 0) * share)
        smaller = {"vram_mib": cap_mib, "free_mib": min(cap_mib, gpu.free_mib or cap_mib)}
        gpus.append(gpu.model_copy(update=smaller) if share < 1 else gpu)
    memory = profile.memory
    if ram_mib:
        cap_gib = ram_mib / 1024
        memory = memory.model_copy(update={"limit_gib": min(cap_gib, memory.limit_gib or cap_gib)})
    return profile.model_copy(update={"gpus": gpus, "memory": memory})
