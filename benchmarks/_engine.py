"""An engine in a process of its own, which may take the plugin from another checkout. It imports none of the plugin."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path


class Engine:
    """Creating one starts it, and returns at once. Without options, it imports SGLang and waits to be sent them."""

    def __init__(self, options=None, checkout=None, **variables):
        environment = os.environ | variables
        if checkout:
            here, path = str(Path(__file__).parents[1]), environment["PYTHONPATH"]
            environment["PYTHONPATH"] = path.replace(f"{here}/", f"{checkout}/")
        command = [sys.executable, "-P", __file__]
        self.process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        if options:
            self.submit(**options)

    def submit(self, **request):
        """Queues `generate(**request)`."""
        print(json.dumps(request), file=self.process.stdin, flush=True)

    def answer(self):
        """The oldest request's seconds, how many of its rows ended well, and the engine's memory."""
        return json.loads(self.process.stdout.readline())

    def stop(self):
        self.process.stdin.close()


def serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # SGLang prints too
    from sglang.srt.entrypoints.engine import Engine

    with Engine(**json.loads(input())) as engine:
        memory = engine.get_server_info()["internal_states"][0]["memory_usage"]
        for line in sys.stdin:
            request, start = json.loads(line), time.perf_counter()
            rows = engine.generate(**request)
            seconds = time.perf_counter() - start
            whole = sum(row["meta_info"]["finish_reason"]["type"] == "length" for row in rows)
            print(json.dumps({"seconds": seconds, "whole": whole, "memory": memory}), file=answers, flush=True)


if __name__ == "__main__":
    serve()
