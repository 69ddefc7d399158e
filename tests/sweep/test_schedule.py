"""What is started, asked and stopped for a block."""

import random
from dataclasses import replace

import pytest

from mtptune.flags.tables.settings import Settings
from mtptune.sweep.measure.block import Block, asks_of
from mtptune.sweep.measure.schedule import MOST_LOADED, Send, Start, Stop, can_load, schedule
from tests.support.blank_models import HYBRID_DENSE, LLAMA
from tests.support.gpu_simulation import Rig, Weights
from tests.support.simulation import Numbered, space_for

PROMPTS = Numbered().prompts(0, fresh=True)


def configs(space, *settings):
    return [space.config(space.engines[0], Settings(ctx=1024, **one)) for one in settings]


def block_of(entrants, prompts=PROMPTS):
    return Block("grid", 0, dict.fromkeys(entrants, asks_of(prompts)))


def story(actions, entrants):
    marks = {Start: "+", Stop: "-"}
    return " ".join(
        "ABC"[entrants.index(one.config)] if isinstance(one, Send) else marks[type(one)] for one in actions
    )


@pytest.mark.parametrize(
    ("holds_two", "apart", "expected"),
    [
        (True, False, "+ + A B B A A B B A - -"),
        (True, True, "+ A A A A - + B B B B -"),
        (False, False, "+ A A A A - + B B B B -"),
    ],
)
def test_servers_that_fit_together_take_turns_by_the_request(tmp_path, holds_two, apart, expected):
    pair = configs(space_for(tmp_path, holds_two=holds_two), {}, {"threads": 3})
    assert story(schedule(block_of(pair), apart=apart), pair) == expected


@pytest.mark.parametrize(
    ("dialect", "spec", "launches"),
    [("ik", "mtp", 1), ("ik", "ngram", 3), ("ik", "draft", 3), ("mainline", "mtp", 3)],
)
def test_one_process_serves_several_lengths_only_where_that_changes_nothing(
    dialect, spec, launches, tmp_path
):
    space = (
        Rig(Weights(HYBRID_DENSE), dialect, ((24576, 900),)).space() if spec == "mtp" else space_for(tmp_path)
    )
    lengths = configs(space, *({"spec": spec, "draft_len": length} for length in (2, 8, 4)))
    actions = schedule(block_of(lengths), own_processes=False)
    started = [one.process for one in actions if isinstance(one, Start)]
    assert len(started) == launches
    for send in (one for one in actions if isinstance(one, Send)):
        length = send.fields.get("speculative.n_max", send.process.settings.draft_len)
        assert length == send.config.settings.draft_len <= send.process.settings.draft_len


def test_a_session_is_never_asked_twice_of_one_process():
    space = Rig(Weights(HYBRID_DENSE), "ik", ((24576, 900),)).space()
    lengths = configs(space, *({"spec": "mtp", "draft_len": length} for length in (2, 4)))
    actions = schedule(block_of(lengths, [replace(PROMPTS[0], session="s", turn=1)]), own_processes=False)
    assert not any(one.fields or one.can_be_repeated for one in actions if isinstance(one, Send))


@pytest.mark.parametrize(("card_mib", "fits"), [(12288, False), (81920, True)])
def test_a_card_is_shared_only_with_plenty_to_spare(card_mib, fits):
    space = Rig(Weights(LLAMA), "mainline", ((card_mib, 900),)).space()
    memory = space.profile.memory.model_copy(update={"available_gib": 200})
    space = replace(space, profile=space.profile.model_copy(update={"memory": memory}), _built={}, _known={})
    assert can_load(configs(space, {"gpu_layers": 99}, {"gpu_layers": 99, "threads": 3})) == fits


def test_two_sockets_are_never_shared(tmp_path):
    assert not can_load(
        configs(space_for(tmp_path, profile="xeon-e5-2680v4-dual", holds_two=True), {}, {"threads": 3})
    )


@pytest.mark.parametrize("holds_two", [False, True])
def test_every_ask_is_sent_once_in_its_order_to_a_live_process(tmp_path, holds_two):
    every = configs(space_for(tmp_path, holds_two=holds_two), *({"threads": n} for n in range(1, 10)))
    for seed in range(100):
        rng = random.Random(seed)
        asks = {
            config: asks_of(PROMPTS[rng.randrange(4) :]) for config in rng.sample(every, rng.randint(1, 9))
        }
        live, sent = set(), {config: [] for config in asks}
        for action in schedule(Block("grid", 0, asks)):
            if isinstance(action, Send):
                assert action.process in live
                sent[action.config] += action.asks
            else:
                live ^= {action.process}
            assert len(live) <= (MOST_LOADED if holds_two else 1)
        assert (sent, live) == (asks, set())
