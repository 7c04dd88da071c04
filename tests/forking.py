"""New processes for tests, forked from one that has paid for the imports."""

import multiprocessing
import os
import runpy
import sys
from contextlib import redirect_stdout

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["torch._dynamo", "niels_gpt.autotune.planner", "pytest", "sacrebleu", "sklearn.svm"])


def run_as_script(path, folder, *args):
    """In `folder`, where the file `printed` gets its output."""
    os.chdir(folder)
    sys.argv = [str(path), *args]
    with (folder / "printed").open("w") as out, redirect_stdout(out):
        runpy.run_path(str(path), run_name="__main__")
