"""Reading a header with a 150,000-token vocabulary, against gguf.GGUFReader. Target: 20 times faster."""

import sys
import tempfile
import time
from pathlib import Path

from gguf import GGUFReader

from mtptune.model.reader import read_model

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.gguf_files import DENSE_70B, write_model

VOCAB = 150_000
ROUNDS = 3  # the readers take turns, and each one's best time counts
# A real byte-pair vocabulary comes with a type for each token and about as many merges.
TOKENIZER = {
    "tokenizer.ggml.token_type": [1] * VOCAB,
    "tokenizer.ggml.merges": [f"t{index} t{index + 1}" for index in range(VOCAB)],
}
FILES = {"small": {}, "huge (sparse)": DENSE_70B | {"quant": "F16"}}


def seconds(read, path):
    start = time.perf_counter()
    result = read(path)
    return time.perf_counter() - start, len(result.tensors)


def main():
    print(f"{'file':<14}{'GB':>8}{'GGUFReader s':>14}{'mtptune s':>11}{'ratio':>8}")
    with tempfile.TemporaryDirectory() as folder:
        for name, shape in FILES.items():
            path = write_model(Path(folder) / "model.gguf", vocab=VOCAB, metadata=TOKENIZER, **shape)
            rounds = [(seconds(GGUFReader, path), seconds(read_model, path)) for _ in range(ROUNDS)]
            (theirs, their_tensors), (ours, our_tensors) = (min(side) for side in zip(*rounds, strict=True))
            if their_tensors != our_tensors:
                sys.exit(f"The readers disagree: {their_tensors} tensors against {our_tensors}.")
            gb = path.stat().st_size / 1e9
            print(f"{name:<14}{gb:>8.2f}{theirs:>14.2f}{ours:>11.3f}{theirs / ours:>7.0f}x")


if __name__ == "__main__":
    main()
