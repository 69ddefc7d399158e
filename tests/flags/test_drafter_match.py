import pytest

from mtptune.core.errors import InputError
from mtptune.flags.drafter_match import check_drafter, drafter_problem
from tests.support.planning import head_only, model

TOKENS = [f"t{index}" for index in range(320)]
ADDS_BOS = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 1}


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"vocab": 1000}, "1,000 tokens"),
        ({"metadata": {"tokenizer.ggml.model": "llama"}}, "of type llama"),
        ({"metadata": {"tokenizer.ggml.tokens": [*TOKENS[:-1], "other"]}}, "token 319"),
        ({"metadata": ADDS_BOS | {"tokenizer.ggml.bos_token_id": 3}}, "BOS token is 3"),
        ({"metadata": {"tokenizer.ggml.add_bos_token": False}}, "adds a BOS"),
    ],
)
def test_another_vocabulary_is_refused(shape, message):
    with pytest.raises(InputError, match=message):
        check_drafter(model(metadata=ADDS_BOS), model(**shape))


def test_padding_and_renamed_control_tokens_are_allowed():
    tokens = ["<pad>", *TOKENS[1:], *["unused"] * 128]
    assert drafter_problem(model(), model(metadata={"tokenizer.ggml.tokens": tokens})) is None


def test_a_separate_head_must_be_made_for_the_model():
    head = head_only(arch="qwen35", layers=4, mtp=1)
    assert drafter_problem(model(arch="qwen35"), head) is None
    assert "for qwen35 models" in drafter_problem(model(), head)
    assistant = model(arch="gemma4-assistant", keys={"embedding_length_out": 512})
    assert drafter_problem(model(arch="gemma4", width=512), assistant) is None
    assert "512 wide" in drafter_problem(model(arch="gemma4"), assistant)
