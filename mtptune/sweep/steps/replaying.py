"""Replay, set up for the model and the drafters of one run."""

from collections.abc import Sequence

from mtptune.flags.tables.drafters import block_draft_len
from mtptune.launch.builds.engine import Engine
from mtptune.sweep.replay.predictor import Predictor
from mtptune.sweep.samples.sample import Sample
from mtptune.sweep.steps.space import Space


def predictor_for(space: Space, engine: Engine, samples: Sequence[Sample], answer_tokens: int) -> Predictor:
    blocks = {name: block_draft_len(draft) for name, draft in space.draft_names.items()}
    return Predictor(
        samples, engine.caps.traits, engine.name, answer_tokens, blocks, space.model.is_recurrent
    )
