"""The client for `serving.py`. It runs as a script, so that it shares no GIL with the server.

It reads a server's address and some request bodies from its input, streams them all at once, and
prints when the first and the last event of each arrived.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from typing import Any

_PATIENCE = 600  # Seconds. The first event waits for every prefill, and for kernels to compile.


def stream(address: str, body: dict[str, Any]) -> tuple[float, float]:
    with closing(HTTPConnection(address, timeout=_PATIENCE)) as connection:
        headers = {"content-type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        times, line = [], b""
        for line in filter(bytes.strip, connection.getresponse()):
            times.append(time.perf_counter())
            if b'"length"' in line:
                return times[0], times[-1]
            if b'"error"' in line:
                break
    sys.exit(f"the server did not finish a reply: {line[:300].decode(errors='replace')}")


if __name__ == "__main__":
    address, bodies = json.load(sys.stdin)
    with ThreadPoolExecutor(len(bodies)) as threads:
        json.dump(list(threads.map(partial(stream, address), bodies)), sys.stdout)
