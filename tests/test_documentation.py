"""Runs the Python examples of the manual. A page's examples run in order, as one program."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support import CAPTURES, ROOT

PAGES = sorted(
    path for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if "```python" in path.read_text()
)
SPARK_SETUP = """
import os, sys
from pyspark.sql import SparkSession
os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
"""
REQUIREMENTS = {
    "lab.md": ("jdk17", "mvn", "module:pyspark"),
    "pyshark.md": ("tshark", "root"),
    "python-api.md": ("jdk17", "mvn"),
    "replay-targets.md": ("jdk17", "mvn"),
    "scapy.md": ("jdk17", "mvn"),
    "spark-data-source.md": ("java", "module:pyspark"),
}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=pytest.mark.needs(*REQUIREMENTS.get(page.name, ())))
        for page in PAGES
    ],
)
def test_python_examples_run(page, tmp_path, request):
    program = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    (tmp_path / "captures").symlink_to(CAPTURES)
    if "staging-rm" in program:
        program = re.sub(r"staging-rm(:8032)?", request.getfixturevalue("cluster").rm, program)
    if "/data/captures" in program:
        (tmp_path / "data/rm1").mkdir(parents=True)
        shutil.copy(CAPTURES / "3.4.2-shell.pcap", tmp_path / "data/rm1")
        program = SPARK_SETUP + program.replace("/data/captures", str(tmp_path / "data"))
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name
)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
