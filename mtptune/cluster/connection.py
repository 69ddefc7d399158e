"""Reaching the scheduler, and knowing which workers it has."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Any

from distributed import Client
from distributed.comm.addressing import get_address_host
from distributed.versions import VersionMismatchWarning

from mtptune.core.errors import InputError, MtptuneError

CONNECT_S = 10  # guess
_START_ONE = "Start `dask scheduler` and give the address that it prints, such as tcp://10.0.0.5:8786."


class _Client(Client):
    def start(self, **options: Any) -> None:
        """dask leaves a client that was refused open, which then hangs at exit and prints a traceback."""
        try:
            super().start(**options)  # type: ignore[no-untyped-call]
        except BaseException:
            with suppress(Exception):
                self.close(timeout=CONNECT_S)
            raise


@contextmanager
def connect(address: str) -> Iterator[Client]:
    """dask's own configuration supplies the certificates for a tls:// address."""
    address = address.strip()
    if not address:  # dask would start a cluster of its own
        raise InputError("The scheduler's address is empty.", _START_ONE)
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # it logs a traceback for each lost worker
    warnings.simplefilter("ignore", VersionMismatchWarning)
    try:
        client = _Client(address, timeout=CONNECT_S, set_as_default=False, name="mtptune")
    except (OSError, ValueError, TypeError, RuntimeError, AssertionError) as error:
        why = str(error.__cause__ or error).rstrip(".")
        fix = _START_ONE
        if address.startswith("tls://"):
            fix = "Check the address, and that dask's configuration here names your certificates."
        elif "encryption required" in why:
            fix = "Begin the address with tls://."
        raise InputError(f"Cannot reach a scheduler at {address}: {why}.", fix) from error
    try:
        yield client
    finally:
        client.close(timeout=CONNECT_S)


def workers_by_host(client: Client) -> dict[str, list[str]]:
    try:
        addresses = sorted(client.nthreads())
    except (OSError, RuntimeError) as error:
        raise MtptuneError(
            "The scheduler has stopped answering.", "Start it again; the same command resumes."
        ) from error
    hosts: dict[str, list[str]] = {}
    for address in addresses:
        hosts.setdefault(get_address_host(address), []).append(address)
    return dict(sorted(hosts.items()))


def version_problem(client: Client, address: str) -> InputError | None:
    """Asked through the standard library, since the worker may be unable to read anything of ours."""
    ours = version("mtptune")
    theirs = client.run(version, "mtptune", workers=[address], on_error="return").get(address)
    if theirs == ours:
        return None
    cause = f"It has mtptune {theirs}, not {ours}." if isinstance(theirs, str) else "It has no mtptune."
    return InputError(cause, "Install this version with the extra `cluster` there, and restart its worker.")
