"""SGLang's HTTP server, for the tests that need the real one."""

import contextlib
import time

import httpx


def wait_until_serving(http, process, log):
    """Asks the server itself. Its log says that it is running before its port is open."""
    while process.poll() is None:
        with contextlib.suppress(httpx.TransportError):
            if http.get("/v1/models").is_success:
                return
        time.sleep(0.2)
    raise AssertionError(f"The server stopped:\n{log.read_text()}")
