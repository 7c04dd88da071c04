"""llama.cpp's server on loopback, as the GGUF tests drive it."""

import http.client
import json
import os
import re
import shutil
import subprocess
import time
from contextlib import closing, contextmanager

from conftest import ROOT, missing

SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", ""), str(ROOT / ".tools" / "llama.cpp" / "bin")])
PATIENCE_SECONDS = 120

# llama.cpp rounds keys and values to F16 unless told otherwise, which can change a close greedy choice.
F32_ATTENTION = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")


class Server:
    def __init__(self, port):
        self.port = port

    def request(self, route, **body):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)) as connection:
            connection.request("POST" if body else "GET", route, json.dumps(body) if body else None)
            response = connection.getresponse()
            return response.status, json.load(response)

    def post(self, route, **body):
        status, answer = self.request(route, **body)
        assert status == 200, answer
        return answer

    def encode(self, text):
        return self.post("/tokenize", content=text)["tokens"]

    def decode(self, ids):
        return self.post("/detokenize", tokens=ids)["content"]

    def prompt_ids(self, messages):
        """The two steps that the server takes with a chat request."""
        prompt = self.post("/apply-template", messages=messages)["prompt"]
        return self.post("/tokenize", content=prompt, add_special=True)["tokens"]

    def greedy(self, prompt, count, banned):
        """`count` ids, none of them in `banned`, with their text and log-probabilities."""
        bias = [[token, False] for token in banned]
        answer = self.post("/completion", prompt=prompt, n_predict=count, logit_bias=bias, n_probs=1, temperature=0)
        steps = answer["completion_probabilities"]
        return [step["id"] for step in steps], answer["content"], [step["logprob"] for step in steps]


@contextmanager
def serving(folder, *options):
    program = shutil.which("llama-server", path=SEARCH_PATH) or missing(
        "llama.cpp, which `.ci/install llama.cpp` installs"
    )
    command = [program, "--model", folder / "model.gguf", "--host", "127.0.0.1", "--port", "0", "--offline"]
    command += ["--ctx-size", "512", "--parallel", "1", "--threads", "1", "--device", "none", "--fit", "off", *options]
    log = folder.with_suffix(".log")
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not (ready := re.search(rb"listening on http://127.0.0.1:(\d+)\s", log.read_bytes())):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")
                time.sleep(0.02)
            yield Server(int(ready[1]))
        finally:
            process.kill()
