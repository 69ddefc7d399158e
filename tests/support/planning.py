"""Machines and header-only models for tests of the proposal, the estimates and the findings."""

from pathlib import Path

from mtptune.flags.candidate import Candidate
from mtptune.flags.capabilities import of_dialect
from mtptune.flags.setup import Setup
from mtptune.model.info import ModelInfo, Tensor
from mtptune.model.tensor_types import BY_NAME
from mtptune.probe.profile import Profile
from tests.support.gguf_files import model_parts

IK, MAINLINE = of_dialect("ik"), of_dialect("mainline")


def model(**shape):
    """What reading write_model(path, **shape) would give, without the file."""
    metadata, rows = model_parts(**shape)
    return from_parts(metadata, rows)


def from_parts(metadata, rows=()):
    tokens = tuple(token.encode() for token in metadata.get("tokenizer.ggml.tokens", ()))
    tensors = tuple(Tensor(name, kind, shape, BY_NAME[kind].size_bytes(shape)) for name, shape, kind in rows)
    metadata = {key: tuple(value) if isinstance(value, list) else value for key, value in metadata.items()}
    size = sum(tensor.size_bytes for tensor in tensors)
    return ModelInfo(Path("/models/model.gguf"), size, "0", tensors, metadata, tokens)


def head_only(**shape):
    """A file that holds just the MTP block of the model with this shape."""
    metadata, rows = model_parts(**shape)
    last = f"blk.{shape['layers']}."
    return from_parts(metadata, [row for row in rows if row[0].startswith(last) or "blk." not in row[0]])


def machine(*, cores=8, ram_gib=64, nodes=1, vram_gib=(), unified=False, cpu=None, **memory):
    """Two threads a core, one socket a node, and 60 GB/s."""
    each = cores // nodes
    gpus = [{"name": "Card", "vram_mib": int(size * 1024), "peak_gbs": 900} for size in vram_gib]
    return Profile.model_validate(
        {
            "source": "measured",
            "cpu": {
                "sockets": nodes,
                "cores": cores,
                "threads": 2 * cores,
                "isa": ["avx", "avx2"],
                **(cpu or {}),
            },
            "numa": [
                {
                    "id": n,
                    "cpus": list(range(n * each, (n + 1) * each)),
                    "cores": each,
                    "memory_gib": ram_gib / nodes,
                }
                for n in range(nodes)
            ],
            "memory": {"total_gib": ram_gib, "read_gbs": 60, **memory},
            "gpus": [{"name": "Chip", "unified": True, "peak_gbs": 400}] if unified else gpus,
        }
    )


def candidate(model, settings, machine, build, draft=None):
    return Candidate(Setup(build, model, machine, draft), settings)
