"""The proxy's life, from its port to the signal that ends it."""

import asyncio
import socket
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from mtptune.launch.server.address import LOOPBACK
from mtptune.launch.server.serve import check_address, handling_signals
from mtptune.record.proxy import proxying
from mtptune.record.recording import Outcome, Recording
from mtptune.record.upstream import Upstream


def record(
    upstream: Upstream, port: int, path: Path, *, ready: Callable[[str], None], warn: Callable[[str], None]
) -> Counter[Outcome]:
    """Serve until Ctrl-C or SIGTERM, and count what became of the requests. `ready` gets the address."""
    upstream.check_is_not(port)
    check_address(LOOPBACK, port)
    with socket.create_server((LOOPBACK, port)) as listener, asyncio.Runner() as runner:
        port = listener.getsockname()[1]
        upstream.check_is_not(port)  # a stopped server's port is a free one
        loop, stop = runner.get_loop(), asyncio.Event()

        def on_signal(number: int, frame: object) -> None:
            loop.call_soon_threadsafe(stop.set)

        async def serve(recording: Recording) -> None:
            async with proxying(listener, upstream, recording):
                ready(f"http://{LOOPBACK}:{port}")
                await stop.wait()

        with (
            handling_signals(("SIGINT", "SIGTERM", "SIGBREAK"), on_signal),
            closing(Recording(path, warn)) as recording,
        ):
            runner.run(serve(recording))
    return recording.counts
