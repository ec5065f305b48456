"""Tests the HTML report in headless Chromium. All tests share one browser."""

import shutil
from functools import cache

import pytest

import yarnsniff
from tests.analyze.helpers import copy_call, diagnose, read_calls, read_results
from tests.analyze.report.helpers import MARKUP_TEXT, render_page, run_diagnose
from tests.support import CAPTURES, run
from yarnsniff.analyze.report import calls

pytestmark = pytest.mark.needs("chromium", "module:playwright")

CHROMIUM_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
)
FAILURES = CAPTURES / "3.4.2-failures.pcap"
SPARK = CAPTURES / "frameworks/spark-executor-oom.pcap.xz"
SPARK_APPLICATION = "application_1799309085147_0002"
SPARK_EXECUTOR = "container_1799309085147_0002_01_000002"


@pytest.fixture(scope="module")
def open_tab():
    """Yield a function that returns a shared offline tab and the list that collects its errors."""
    from playwright.sync_api import sync_playwright

    @cache
    def get_tab(has_touch):
        tab, errors = browser.new_page(offline=True, has_touch=has_touch), []
        tab.set_default_timeout(60_000)
        for event in ("dialog", "pageerror", "console"):
            tab.on(event, lambda detail: errors.append(str(detail)))
        tab.on(
            "request",
            lambda request: request.url.startswith(("file:", "blob:")) or errors.append(request.url),
        )
        return tab, errors

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS.split()
        )
        yield get_tab


@pytest.fixture
def load_page(open_tab, tmp_path):
    """Yield a function that opens a page. Any dialog, console message or request fails the test."""
    errors = []

    def open_page(content, fragment="", width=1280, has_touch=False):
        nonlocal errors
        tab, errors = open_tab(has_touch)
        errors.clear()
        tab.set_viewport_size({"width": width, "height": 800})
        (tmp_path / "page.html").write_bytes(content)
        tab.goto((tmp_path / "page.html").as_uri() + fragment)
        wait_until_rendered(tab)
        return tab

    yield open_page
    assert errors == []


def wait_until_rendered(tab):
    tab.wait_for_function("() => document.body.ariaBusy === 'false'", polling=10)


def select_element(tab, selector):
    tab.locator(selector).first.click()
    wait_until_rendered(tab)


def send_keys(tab, *keys):
    for key in keys:
        tab.keyboard.press(key)
    wait_until_rendered(tab)


def search_calls(tab, text):
    tab.fill("#call-search", text)
    wait_until_rendered(tab)


def select_plot_period(tab):
    surface = tab.locator("#rate .surface")
    surface.drag_to(surface, source_position={"x": 200, "y": 40}, target_position={"x": 400, "y": 40})
    wait_until_rendered(tab)


def list_ids(tab, selector):
    return tab.eval_on_selector_all(selector, "elements => elements.map(element => element.id)")


def list_matching_row_ids(tab):
    """Return the ids of the call rows on all pages of the list."""
    row_ids = list_ids(tab, ".call")
    while tab.is_enabled("#next"):
        tab.dispatch_event("#next", "click")
        wait_until_rendered(tab)
        row_ids += list_ids(tab, ".call")
    return row_ids


def read_row_ids(capture, **filters):
    return {f"call-{call.packet_number}-{call.call_id}" for call in yarnsniff.read(capture, **filters)}


def get_view_state(tab):
    return {
        "open": list_ids(tab, "details[id][open]"),
        "rows": list_ids(tab, ".call"),
        "search": tab.input_value("#call-search"),
        "failed": tab.is_checked("#failed-only"),
        "period": tab.text_content("#call-period"),
    }


def get_focused_id(tab):
    return tab.evaluate("document.activeElement.closest('[id]')?.id")


def is_in_viewport(tab, selector):
    box = tab.locator(selector).first.bounding_box()
    return -1 <= box["y"] < tab.viewport_size["height"] - 20


def test_report_of_failures_shows_findings_plots_timelines_and_bodies(load_page):
    tab = load_page(run_diagnose(FAILURES))
    tab.wait_for_selector("#rate rect.fill")
    tab.wait_for_selector("#latency path.stroke", state="attached")
    application_card = tab.locator("#application_1799095334960_0004")
    application_card.locator("text=exit 3").wait_for()
    for phase in ("path.requested", "rect.granted", "rect.localizing", "rect.running", "circle.error"):
        assert application_card.locator(phase).count(), phase

    finding = tab.locator(".finding", has_text="Localization failed").first
    if finding.get_attribute("open") is None:
        finding.locator("summary").first.click()
    finding.locator(".evidence a").first.click()
    tab.locator(".call[open] .tree >> text=FETCH_FAILURE").first.wait_for()


def test_report_of_spark_failure_shows_chain_and_durations(load_page):
    tab = load_page(run_diagnose(SPARK))
    chain = tab.locator(".chain .finding .head b")
    assert tab.locator(".chain").count() == 1
    assert chain.all_inner_texts() == ["Out of heap memory", "ApplicationMaster failed", "Application failed"]
    assert tab.locator(".finding.depth-2").count() == 1
    assert f"-applicationId {SPARK_APPLICATION} -containerId {SPARK_EXECUTOR}" in tab.text_content(
        ".finding code"
    )

    attempts = tab.locator(".attempt").all_text_contents()
    assert [text[:9] for text in attempts] == ["Attempt 1", "Attempt 2"]
    for line in run("timeline", SPARK).stdout.splitlines()[1:6]:
        assert " ".join(line.rstrip("█▏ ").split()) in attempts[0]


def test_view_after_reload_and_back_is_restored(load_page):
    tab = load_page(run_diagnose(SPARK))
    states = [get_view_state(tab)]
    for change_view in (
        lambda: select_element(tab, ".finding.depth-1 > summary"),
        lambda: select_element(tab, ".finding.depth-0 > summary"),
        lambda: search_calls(tab, "heartbeat"),
        lambda: select_element(tab, "#next"),
        lambda: select_element(tab, "#failed-only"),
        lambda: select_plot_period(tab),
        lambda: select_element(tab, ".call > summary"),
    ):
        change_view()
        assert get_view_state(tab) != states[-1]
        states.append(get_view_state(tab))
    tab.reload()
    wait_until_rendered(tab)
    assert get_view_state(tab) == states.pop()
    assert is_in_viewport(tab, ".call[open] .tree")
    for expected in reversed(states):
        tab.go_back()
        wait_until_rendered(tab)
        assert get_view_state(tab) == expected


def test_deep_link_to_finding_or_call_opens_and_focuses_it(load_page):
    last_finding = diagnose(read_results(FAILURES))[-1]
    last_call = read_calls(FAILURES, "nodeHeartbeat")[-1]
    tab = load_page(run_diagnose(FAILURES), f"#finding-{last_finding['id']}")
    assert last_finding["title"] in tab.inner_text(f"#finding-{last_finding['id']}[open]")
    assert is_in_viewport(tab, f"#finding-{last_finding['id']} dl")

    row_id = f"call-{last_call.packet_number}-{last_call.call_id}"
    tab.goto(f"{tab.url.partition('#')[0]}#{row_id}?search=submitApplication")
    wait_until_rendered(tab)
    assert is_in_viewport(tab, f"#{row_id} .tree")
    assert get_focused_id(tab) == row_id


def test_deep_link_to_application_beyond_first_page_shows_it(load_page):
    call = read_calls("incidents/stuck-accepted.pcap", "getApplicationReport")[-1]
    report = call.response["application_report"]
    reports = [report | {"applicationId": {"id": number, "cluster_timestamp": 7}} for number in range(1, 41)]
    results = [
        copy_call(call, {"application_id": each["applicationId"]}, {"application_report": each}, index / 100)
        for index, each in enumerate(reports)
    ]
    tab = load_page(render_page(results), "#application_7_0040")
    assert is_in_viewport(tab, "#application_7_0040[open] .drawing svg")
    assert tab.locator(".application").count() == 31
    select_element(tab, "#application-list > button")
    assert tab.locator(".application").count() == 40
    assert get_focused_id(tab) == "application_7_0031"


def test_url_with_invalid_parameters_shows_all_calls(load_page):
    tab = load_page(run_diagnose(SPARK), "#%E0<img>?from=x&to=1e99&start=-5&cards=NaN&open=%00&other=1")
    assert tab.inner_text("#call-count") == "1 to 50 of 211"


@pytest.mark.parametrize("capture", [SPARK, FAILURES], ids=lambda path: path.name)
def test_failed_only_lists_calls_of_failures_option(load_page, capture):
    tab = load_page(run_diagnose(capture), "#calls?failed=1")
    row_ids = {row_id for row_id in list_matching_row_ids(tab) if row_id.startswith("call-")}
    assert row_ids == read_row_ids(capture, failures=True) != set()


def test_failed_only_for_application_lists_failures_in_successful_calls(load_page):
    tab = load_page(run_diagnose(SPARK))
    select_element(tab, ".application >> text=Show calls")
    select_element(tab, "#failed-only")
    assert set(list_ids(tab, ".call")) == read_row_ids(SPARK, failures=True)
    assert set(tab.locator(".call .status").all_inner_texts()) == {"SUCCESS"}


def test_report_with_filter_names_it_and_is_not_green(load_page):
    tab = load_page(run_diagnose(FAILURES, "--method", "getQueueInfo", "--where", "method != '<img>'"))
    assert "--method getQueueInfo --where 'method != '\"'\"'<img>'" in tab.inner_text("#filter")
    assert "No finding matches --method getQueueInfo" in tab.inner_text("#findings")
    assert tab.locator("header .good, #findings .good, img").count() == 0


def test_period_set_and_cleared_keeps_other_filters(load_page):
    tab = load_page(run_diagnose(SPARK), "#?search=nodeHeartbeat&failed=1")
    unrestricted = get_view_state(tab)
    select_plot_period(tab)
    restricted = get_view_state(tab)
    assert (restricted["search"], restricted["failed"]) == ("nodeHeartbeat", True)
    assert set() < set(restricted["rows"]) < set(unrestricted["rows"])
    select_element(tab, "#call-period")
    assert get_view_state(tab) == unrestricted


def test_report_of_outage_lists_refused_connections(load_page):
    tab = load_page(render_page(read_results("incidents/rm-failover.pcap")))
    select_element(tab, ".evidence >> text=connection refused")
    assert is_in_viewport(tab, "#notice-98[open] .citation")
    select_element(tab, "#failed-only")
    assert "198.18.88.11:8031" in tab.inner_text("#notice-98")


def test_layout_at_each_width_cuts_off_no_text(load_page):
    tab = load_page(run_diagnose(SPARK))
    select_element(tab, ".finding.depth-1 > summary")
    select_element(tab, ".finding.depth-1 >> text=Full text")
    select_element(tab, ".finding.depth-1 .evidence a")
    for width in (1280, 1024, 600, 375):
        tab.set_viewport_size({"width": width, "height": 800})
        overflowing = tab.eval_on_selector_all(
            "html, nav a, .head > *, .finding *, .attempt span, .call > summary > *, .call .body div, pre",
            """elements => elements.filter(element => element.scrollWidth > element.clientWidth + 1
                 || element.getBoundingClientRect().right > innerWidth)
               .map(element => element.outerHTML.slice(0, 80))""",
        )
        assert overflowing == [], width


def test_keyboard_selects_period_and_container_and_moves_focus(load_page):
    tab = load_page(run_diagnose(SPARK))
    tab.focus("#rate .plot")
    send_keys(tab, "End", *["Shift+ArrowLeft"] * 9)
    assert tab.is_visible("#tooltip")
    send_keys(tab, "Enter")
    assert get_focused_id(tab) == "calls"
    last_call = list(yarnsniff.read(SPARK))[-1]
    assert list_ids(tab, ".call")[-1] == f"call-{last_call.packet_number}-{last_call.call_id}"
    assert 2 < tab.locator(".call").count() < 50

    tab.focus(".application .drawing svg")
    send_keys(tab, "End", "ArrowUp", "ArrowUp")
    assert SPARK_EXECUTOR in tab.inner_text(".description")
    send_keys(tab, "Enter")
    assert tab.input_value("#call-search") == SPARK_EXECUTOR

    tab.focus(".evidence a")
    send_keys(tab, "Enter")
    assert get_focused_id(tab) == "call-601-101"
    tab.go_back()
    wait_until_rendered(tab)
    assert get_focused_id(tab) == list_ids(tab, ".finding")[0]


def test_touch_selects_container_and_period(load_page):
    tab = load_page(run_diagnose(SPARK), width=375, has_touch=True)
    tab.locator(".lane").nth(1).tap()
    assert "exit status 143" in tab.inner_text(".description")

    surface = tab.locator("#rate .surface")
    surface.scroll_into_view_if_needed()
    box, session = surface.bounding_box(), tab.context.new_cdp_session(tab)
    for event_type, offsets in (("Start", [20]), ("Move", [60]), ("Move", [120]), ("End", [])):
        points = [{"x": box["x"] + offset, "y": box["y"] + 40} for offset in offsets]
        session.send("Input.dispatchTouchEvent", {"type": f"touch{event_type}", "touchPoints": points})
    tab.wait_for_selector("#call-period")
    wait_until_rendered(tab)
    assert 50 < int(tab.inner_text("#call-count").split()[-1]) < 211
    assert get_focused_id(tab) == "calls"


@pytest.mark.parametrize(
    "capture", [SPARK, CAPTURES / "incidents/rm-failover.pcap"], ids=lambda path: path.name
)
def test_search_for_container_finds_calls_of_container_option(load_page, capture):
    tab = load_page(run_diagnose(capture))
    tab.locator(".lane").last.dispatch_event("click")
    container_id = tab.inner_text(".description").split()[0]
    search_calls(tab, container_id)
    assert set(list_matching_row_ids(tab)) >= read_row_ids(capture, container=container_id) != set()


def test_search_for_name_failed_or_diagnostics_finds_calls(load_page):
    tab = load_page(run_diagnose(SPARK))
    search_calls(tab, "bob-oom allocate")
    assert set(list_matching_row_ids(tab)) >= read_row_ids(SPARK, method="allocate")
    search_calls(tab, "failed")
    assert set(list_matching_row_ids(tab)) >= read_row_ids(SPARK, failures=True)
    search_calls(tab, "external signal")
    assert "call-601-101" in list_ids(tab, ".call")
    search_calls(tab, "containersStatuses")  # a field name
    assert tab.inner_text("#call-count") == "none"
    for text, expected in ((SPARK_EXECUTOR, 1), ("failed", 1), ("succeeded", 0)):
        tab.fill("#application-search", text)
        wait_until_rendered(tab)
        assert tab.locator(".application").count() == expected, text


def test_application_card_link_opens_finding(load_page):
    tab = load_page(run_diagnose(SPARK))
    select_element(tab, ".application >> text=ApplicationMaster failed")
    assert is_in_viewport(tab, ".finding.depth-1[open] dl")


def test_cited_call_shows_marked_evidence_in_viewport(load_page):
    tab = load_page(run_diagnose(SPARK), width=375)
    select_element(tab, ".finding.depth-1 > summary")
    select_element(tab, ".finding.depth-1 .evidence a")
    exit_status, diagnostics = tab.locator(".citation mark").all_inner_texts()
    assert exit_status == "11"
    assert "Exit code: 11" in diagnostics
    assert is_in_viewport(tab, ".citation mark >> nth=1")
    tab.locator(".tree mark >> text=Exit code: 11").wait_for()
    select_element(tab, ".finding.depth-2 > summary")
    select_element(tab, ".finding.depth-2 .evidence a")
    assert is_in_viewport(
        tab, f"#{get_focused_id(tab)} mark >> text=Max number of executor failures (1) reached"
    )


def test_slowest_first_with_unanswered_call_sorts_by_wait(load_page):
    answered, template = read_calls("3.4.2-shell.pcap", "nodeHeartbeat")[:2]
    unanswered = copy_call(template)
    unanswered.rpc_response = None
    unanswered.mark_no_response(unanswered.time + 30, None)
    tab = load_page(render_page([answered, unanswered]), "#calls?slowest=1")
    assert tab.locator(".call .status").all_inner_texts() == ["NO_RESPONSE", "SUCCESS"]
    assert tab.inner_text(".call .latency") == "> 30 s"


def test_report_with_markup_in_calls_escapes_it(load_page):
    results = read_results("incidents/stuck-accepted.pcap")
    report = read_calls("incidents/stuck-accepted.pcap", "getApplicationReport")[-1]
    fields = dict.fromkeys(("name", "queue", "user", "diagnostics"), MARKUP_TEXT) | {
        "yarn_application_state": "FAILED"
    }
    markup_call = copy_call(
        report, response={"application_report": report.response["application_report"] | fields}
    )
    tab = load_page(
        render_page(
            [
                *results,
                markup_call,
                copy_call(report, time_offset=1, exception=MARKUP_TEXT, error=MARKUP_TEXT),
            ]
        )
    )
    assert '("<script>alert(1)</script>") was still ACCEPTED' in tab.inner_text("#findings")
    assert "<script>alert(1)</script>" in tab.inner_text("#application-list")
    search_calls(tab, "onerror")
    for row in tab.locator(".call > summary").all():
        row.click()
    tab.locator(".call .tree >> text=onerror").first.wait_for()
    tab.locator(".call pre").first.wait_for()
    assert tab.locator("img").count() == 0
    assert "\u202e" not in tab.inner_text("body")


def test_report_without_calls_shows_message(load_page):
    assert "no calls to analyze" in load_page(render_page([])).inner_text("#findings")


def test_report_with_20000_calls_stays_small_and_searchable(load_page):
    heartbeat = read_calls("3.4.2-shell.pcap", "nodeHeartbeat")[0]
    last_call = copy_call(read_calls("3.4.2-shell.pcap", "getQueueInfo")[0], time_offset=2000)
    content = render_page(
        [
            *[copy_call(heartbeat, time_offset=number) for number in range(1111)] * 18,
            heartbeat,
            last_call,
        ]
    )
    assert len(content) < 600_000
    tab = load_page(content)
    assert tab.inner_text("#call-count") == "1 to 50 of 20,000"
    assert tab.locator("*").count() < 3000
    search_calls(tab, "getQueueInfo")
    tab.click(".call > summary")
    tab.locator(".call .tree >> text=queueName").first.wait_for()


def test_report_above_limits_notes_omissions_and_keeps_cited_calls(load_page, monkeypatch):
    monkeypatch.setattr(calls, "MAX_CALL_COUNT", 6)
    monkeypatch.setattr(calls, "MAX_STORED_BYTES", 0)
    tab = load_page(render_page(read_results("incidents/preemption.pcap")))
    assert "it omits" in tab.inner_text("#calls .note")
    tab.locator(".evidence a").first.click()
    tab.locator(".call[open] .tree >> text=preempted").first.wait_for()
