"""An engine in a process of its own, with variables of its own. It imports none of the plugin."""

import json
import os
import subprocess
import sys


class Engine:
    """Creating one starts it, and returns at once."""

    def __init__(self, options, **variables):
        command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
        self.process = subprocess.Popen(command, env=os.environ | variables, stdin=pipe, stdout=pipe, text=True)
        self.submit(**options)

    def submit(self, **request):
        """Queues `generate(**request)`."""
        print(json.dumps(request), file=self.process.stdin, flush=True)

    def answer(self):
        """How many of the oldest request's rows ended well, and the engine's memory."""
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
            rows = engine.generate(**json.loads(line))
            whole = sum(row["meta_info"]["finish_reason"]["type"] == "length" for row in rows)
            print(json.dumps({"whole": whole, "memory": memory}), file=answers, flush=True)


if __name__ == "__main__":
    serve()
