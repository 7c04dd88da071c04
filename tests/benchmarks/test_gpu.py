"""CI runs all of `benchmarks/gpu.py --device cpu`. These tests cover what it does when a part goes wrong."""

from helpers import ROOT, python

SCRIPT = ROOT / "benchmarks/gpu.py"


def test_parts_that_run_out_of_time_are_stopped_and_listed(tmp_path):
    python(SCRIPT, "--device", "cpu", "--minutes", 0, cwd=tmp_path, code=1)
    assert (tmp_path / "gpu-report.md").read_text().count("OUT OF TIME") == 6


def test_the_page_gives_the_cause_of_each_failure_without_local_paths(tmp_path):
    (tmp_path / "niels_gpt.py").write_text("raise ImportError('a broken installation')")
    parts = "--only", "doctor", "decoding"
    python(SCRIPT, "--device", "cpu", *parts, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)}, code=1)
    page = (tmp_path / "gpu-report.md").read_text()
    assert page.count("FAILED") == page.count("ImportError: a broken installation") == 2
    assert str(ROOT) not in page
