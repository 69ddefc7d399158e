"""What a model's file name suggests. Used only when the file cannot be read, and always called a guess."""

import re
from dataclasses import dataclass

from mtptune.model.tensor_types import BY_NAME

_MLA = r"deepseek-?(coder-)?(v[23]|r1)|kimi-?k2|glm-?(5|4\.7-flash)"
_NO_MLA = r"gemma|qwen|qwq|llama|gpt-oss|granite|smollm|phi-?\d|mixtral|glm-?4\.[56]"


@dataclass(frozen=True)
class NameHints:
    mla: bool | None = None
    ik_only_type: str | None = None
    shard: tuple[int, int] | None = None  # which, of how many
    mtp_drafter: bool = False
    keeps_whole_window: bool = False


def read_name(path: str | None) -> NameHints:
    name = re.split(r"[/\\]", path or "")[-1].lower()
    shard = re.search(r"-([0-9]{5})-of-([0-9]{5})\.", name)
    types = [word.upper() for word in re.findall(r"(?<![a-z0-9])i?q\d_\w+", name)]
    return NameHints(
        # A distilled model has both names, and the architecture of the one without MLA.
        mla=False if re.search(_NO_MLA, name) else True if re.search(_MLA, name) else None,
        ik_only_type=next(
            (kind for kind in types if kind in BY_NAME and BY_NAME[kind].engines == {"ik"}), None
        ),
        shard=(int(shard[1]), int(shard[2])) if shard else None,
        keeps_whole_window=re.search(_NO_MLA, name) is not None,
        mtp_drafter=re.search(r"^mtp[-_]|assistant|[-_]mtp[-_.]", name) is not None,
    )
