"""Closed-loop load from wrk, on the second core."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from loadtest.traffic.driver import CONNECTIONS, replies
from tests.servers import Server, on_core


def requests_per_second(
    server: Server, messages: Sequence[bytes], seconds: int, connections: int = CONNECTIONS
) -> float:
    script = Path(__file__).with_name("messages.lua")
    options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=60s", f"--script={script}"]
    with tempfile.NamedTemporaryFile() as file:
        file.writelines(b"%d\n%b" % (len(each), each) for each in messages)
        file.flush()
        command = [*on_core(1), "wrk", *options, server.url, "--", file.name]
        result = json.loads(subprocess.run(command, check=True, capture_output=True).stdout.splitlines()[-1])
    if result["failures"]:
        sys.exit(f"{result['failures']} requests failed:\n{server.log}")
    # Waits out the requests that wrk abandoned, which would take the core from the next server.
    replies(server, messages[:1])
    time.sleep(0.5)
    return float(result["rate"])
