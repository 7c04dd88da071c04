"""The fuzzer damages one file of a folder at a time, and gives the folder to a command.

The command may accept it, or refuse it with exit code 2. A traceback, a hang or a leap in memory is a finding.
"""

import io
import resource
import shutil
import signal
import sys
import traceback
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from random import Random

from mutations import mutated_file
from rounds import ROUNDS

MAX_SECONDS = 20  # of processor time
MAX_GROWTH_BYTES = 2**30


class Hang(BaseException):
    """No handler of ordinary exceptions can swallow this."""


def fuzz(folder, patterns, read, inputs):
    """Return the findings of so many `inputs` a round. Each follows from the patterns and its number alone.

    `read` is called in a new copy of `folder`, with the relative path of the damaged file, and returns an exit code.
    The copy in which a finding was first made is kept beside the folder.
    """
    files = sorted(file.relative_to(folder) for pattern in patterns for file in folder.glob(pattern))
    copy, findings = folder.with_name("copy"), {}

    def attempt(file, data):
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(folder, copy)
        (copy / file).write_bytes(data)
        with chdir(copy), redirect_stdout(io.StringIO()), redirect_stderr(log := io.StringIO()):
            return read(file), log.getvalue()

    for file in files:
        code, log = attempt(file, (folder / file).read_bytes())
        assert code == 0, f"{file} is refused even when it is whole: {log}"
    for number in range(inputs * ROUNDS):
        rng = Random(f"{patterns} {number}")
        file = rng.choice(files)
        damaged = mutated_file(file.name, (folder / file).read_bytes(), rng)
        try:
            with _within_limits():
                code, log = attempt(file, damaged)
            assert code in (0, 2), log
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A panic in Rust is no Exception.
            if (place := f"{type(error).__name__} at {_place(error)}") not in findings:
                kept = copy.rename(copy.with_name(f"finding-{number}"))
                findings[place] = f"{kept / file}: {error!r:.200}"
    return findings


@contextmanager
def _within_limits():
    def hang(number, frame):
        raise Hang

    before, previous = _peak_bytes(), signal.signal(signal.SIGPROF, hang)
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    if _peak_bytes() - before > MAX_GROWTH_BYTES:
        raise MemoryError


def _peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _place(error):
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if "niels_gpt" in Path(frame.filename).parts), frames[-1])
    return f"{Path(frame.filename).name}:{frame.lineno}"
