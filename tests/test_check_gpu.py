"""`make check-gpu`, rehearsed on the CPU."""

import subprocess
import sys

import check_gpu
import pytest

from conftest import ROOT
from diptych.models.methods import METHODS


@pytest.mark.slow
def test_the_rehearsal_passes_every_check_and_writes_its_page(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/check_gpu.py", "--rehearse", "--out", tmp_path / "page.html"]
    result = subprocess.run(command, capture_output=True, text=True)
    page = (tmp_path / "page.html").read_text()
    assert result.returncode == 0, page
    for title in (*METHODS, "finetune", "segment", "loader workers", "--compile", "speed"):
        assert f"<td>{title}</td><td>passed</td>" in page


def test_a_failed_check_is_shown_with_its_cause_as_text():
    check = check_gpu.run_check("faulty", lambda: sys.exit("no <kernel>"))
    page = check_gpu.PAGE.render(checks=[check])
    assert "<td>faulty</td><td>failed</td>" in page and "no &lt;kernel&gt;" in page
