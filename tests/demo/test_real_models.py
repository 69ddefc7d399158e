"""The converted models on real engines. MTPTUNE_TEST_LARGE=1 adds the larger ones (6.4 GiB to fetch)."""

import os

import httpx2
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from mtptune.demo.models import SAMPLES, sample_model
from mtptune.sweep.workloads.builtin.prompts import WORKLOADS, builtin_prompt
from tests.conftest import CACHE, cached

TEXTS = [
    *(builtin_prompt(workload, index) for workload in WORKLOADS for index in range(8)),
    "In 1969,  1234567 people paid $3.14159 each;   42\n\n\n7 didn't. WE'LL see, they've said.",
    "\tif (x <= 0) {\r\n\t\treturn -1;   \n}\n    ",
    "naïve café, Ελληνικά, русский, 日本語のテキスト, العربية, ½ ² 🙂👍🏽",
    "<|im_start|>user\nhi<|im_end|>\n<|start_of_role|>user<|end_of_role|>hi<|end_of_text|>",
    " ",
]


@pytest.fixture(params=SAMPLES)
def name(request):
    if request.param != "smollm2-135m" and os.environ.get("MTPTUNE_TEST_LARGE") != "1":
        pytest.skip("MTPTUNE_TEST_LARGE is not 1")
    return request.param


@pytest.fixture
def server(name, serve):
    with serve(cached(lambda: sample_model(name))) as running:
        yield running


def test_it_answers_sensibly_and_stops(server, ask):
    capital = ask(server, "What is the capital of France? Answer in one sentence.", 60)
    assert "Paris" in capital.text
    assert capital.tokens < 40  # it ends by itself
    # Copying from far back fails when the attention weights are laid out wrongly.
    story = "My dog is called Barnaby. " + "We live by the sea and walk on the beach every day. " * 4
    assert "Barnaby" in ask(server, f"{story}What is my dog called?", 24).text


def test_it_tokenizes_as_its_publisher_does(server, name):
    published = hf_hub_download(SAMPLES[name].repo, "tokenizer.json", cache_dir=CACHE / "hub")
    tokenizer = Tokenizer.from_file(published).compile()
    with httpx2.Client(base_url=server.url, trust_env=False) as client:
        for text in TEXTS:
            answer = client.post("/tokenize", json={"content": text, "add_special": True})
            assert answer.json()["tokens"] == list(tokenizer.encode(text).ids), text
