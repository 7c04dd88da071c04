"""Ollama's server on loopback, with a home of its own, as the GGUF tests drive it."""

import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager

from conftest import ROOT, missing
from llama_cpp import PATIENCE_SECONDS, Server

SEARCH_PATH = os.pathsep.join([str(ROOT / ".tools" / "ollama" / "bin"), os.environ.get("PATH", "")])


class Ollama(Server):
    def __init__(self, port, program, environment):
        super().__init__(port)
        self.program, self.environment = program, environment | {"OLLAMA_HOST": f"127.0.0.1:{port}"}

    def create(self, folder):
        """As the export's README says."""
        subprocess.run(
            [self.program, "create", "mine"], cwd=folder, env=self.environment, check=True, capture_output=True
        )

    def chat(self, messages, count, **request):
        options = {"num_predict": count, "num_thread": 1}
        return self.post("/api/chat", model="mine", messages=messages, stream=False, options=options, **request)

    def prompt(self, messages, **request):
        """The text that the Modelfile's template makes of a chat."""
        return self.chat(messages, 1, _debug_render_only=True, **request)["_debug_info"]["rendered_template"]


@contextmanager
def serving(home):
    program = shutil.which("ollama", path=SEARCH_PATH) or missing("Ollama, which `.ci/install ollama` installs")
    environment = {"HOME": str(home), "OLLAMA_HOST": "127.0.0.1:0", "OLLAMA_NO_CLOUD": "1"}
    environment |= {"OLLAMA_MAX_LOADED_MODELS": "1", "TMPDIR": str(home)}
    log = home / "server.log"
    options = {"env": environment, "start_new_session": True}  # so that its runners end with it
    with log.open("wb") as out, subprocess.Popen([program, "serve"], stdout=out, stderr=out, **options) as process:
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not (ready := re.search(rb"Listening on 127.0.0.1:(\d+) ", log.read_bytes())):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")
                time.sleep(0.02)
            yield Ollama(int(ready[1]), program, environment)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
