"""Renders HTML reports."""

from collections import Counter
from functools import cache

from tests.support import run
from yarnsniff.analyze.diagnosis import Diagnosis
from yarnsniff.analyze.pipeline import OffloadedFunction
from yarnsniff.analyze.report.html_report import HtmlReport

MARKUP_TEXT = '</script></pre><img src=x onerror="alert(1)"><!-- },{ \u202e{{7*7}}'


def render_page(results):
    diagnosis = Diagnosis()
    page = HtmlReport(diagnosis, OffloadedFunction)
    page.feed(results)
    diagnosis.finish()
    return page.render([MARKUP_TEXT], Counter())


@cache
def run_diagnose(capture, *options):
    """Return the page that `diagnose --html` writes."""
    process = run("diagnose", capture, *options, "--html", "-")
    assert process.returncode in (0, 1), process.stderr
    return process.stdout.encode()
