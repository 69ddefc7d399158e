"""Which environment variables must never be stored, shown or expanded."""

import re

SECRET_WORDS = "KEY|TOKEN|SECRET|PASSW(?:OR)?D|CREDENTIALS?"


def is_secret(variable: str) -> bool:
    return re.search(SECRET_WORDS, variable, re.IGNORECASE) is not None
