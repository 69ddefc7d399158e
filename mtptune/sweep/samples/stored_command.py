"""What a stored record keeps of a command, whichever release wrote it."""

from typing import Any

from mtptune.flags.commands.privacy import steering, storable_line, without_download_keys


def without_secrets(record: Any) -> Any:
    """Return a sample's or an entry's fields without keys, and with only the names of private variables.

    Fields of the wrong type are left for validation to refuse.
    """
    if not isinstance(record, dict):
        return record
    record = dict(record)
    env, names = record.get("env"), record.get("private_env", [])
    if isinstance(env, dict) and _is_words([*env, *env.values()]) and isinstance(names, list):
        record["env"] = steering(env)
        record["private_env"] = [*names, *(name for name in env if name not in record["env"])]
    if _is_words(record.get("argv")):
        record["argv"] = list(without_download_keys(record["argv"]))
    if "settings" in record:
        record["settings"] = _storable_settings(record["settings"])
    return record


def storable_request(request: dict[str, Any]) -> dict[str, Any]:
    """Return what a run was asked, without the keys and private variables of its commands."""
    request = dict(request)
    if isinstance(request.get("baseline"), str):
        request["baseline"] = storable_line(request["baseline"])
    if _is_words(request.get("commands")):
        request["commands"] = [storable_line(line) for line in request["commands"]]
    if "set" in request:
        request["set"] = _storable_settings(request["set"])
    return request


def _storable_settings(settings: Any) -> Any:
    if isinstance(settings, dict) and _is_words(settings.get("extra")):
        extra = settings["extra"]
        return settings | {"extra": type(extra)(without_download_keys(extra))}
    return settings


def _is_words(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(word, str) for word in value)
