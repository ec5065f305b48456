import time as time_module
from datetime import UTC, date, datetime, time

import pytest

from tests.support import CAPTURES, run, truth
from yarnsniff import YarnsniffError, read
from yarnsniff.dissect.times import make_time_test

SHELL = CAPTURES / "3.4.2-shell.pcap"  # recorded on 2027-01-04, from 20:43 to 20:44 UTC
TIMESTAMP = 1799095442  # date -u -d '2027-01-04 20:44:02' +%s
MIDNIGHT = 1799107200  # date -u -d 2027-01-05 +%s


@pytest.fixture(autouse=True)
def set_time_zone(monkeypatch):
    def set_zone(name):
        monkeypatch.setenv("TZ", name)
        time_module.tzset()

    set_zone("UTC")
    yield set_zone
    monkeypatch.undo()
    time_module.tzset()


@pytest.mark.parametrize(
    "value",
    [
        "1799095442",
        "1799095442000",
        "1799095442000000",
        1799095442000,
        "27/01/04 20:44:02",
        "27/01/04 20:44:02 INFO YarnAllocator: Will request 2 executor container(s)",
        "2027-01-04 20:44:02,000",
        "2027-01-04 20:44:02,000 INFO [main] org.apache.hadoop.yarn.client.RMProxy: Connecting",
        "[2027-01-04 20:44:02.000]Exception from container-launch.",
        "2027-01-04T21:44:02.000+0100:",
        "2027-01-04T20:44:02Z",
        "2027/01/04 20:44:02",
        "2027.01.04 20:44:02 UTC",
        "Mon Jan 04 20:44:02 UTC 2027",
        "[Mon Jan 04 12:44:02 -0800 2027] Application is added to the scheduler",
        "Mon Jan  4 12:44:02 PST 2027",
        "Mon, 04 Jan 2027 20:44:02 GMT",
        "Jan 04, 2027 8:44:02 PM",
        "04/Jan/2027:20:44:02 +0000",
        "4-Jan-2027 20:44:02",
        "20270104204402",
        "20:44:02",
        "21:44:02+01:00",
        time(20, 44, 2),
        datetime(2027, 1, 4, 20, 44, 2, tzinfo=UTC),
    ],
)
def test_time_test_log_format_limits_at_that_timestamp(value):
    timestamps = (TIMESTAMP - 0.001, TIMESTAMP, TIMESTAMP + 0.001)
    assert list(map(make_time_test(value, None), timestamps)) == [False, True, True]
    assert list(map(make_time_test(None, value), timestamps)) == [True, True, False]


@pytest.mark.parametrize(
    "until", ["2027-01-04", "27/01/04", "20270104", "2027-01-04 24:00", date(2027, 1, 4)]
)
def test_time_test_until_date_includes_whole_day(until):
    is_in_range = make_time_test("2027-01-04", until)
    timestamps = (MIDNIGHT - 86401, MIDNIGHT - 86400, MIDNIGHT - 0.001, MIDNIGHT + 0.001)
    assert list(map(is_in_range, timestamps)) == [False, True, True, False]


@pytest.mark.parametrize(
    ("since", "until"), [("23:50", "00:10"), ("2027-01-04 23:50", "0:10"), ("23:50", "2027-01-05 00:10")]
)
def test_time_test_range_across_midnight_selects_both_days(since, until):
    offsets = (-601, -600, 0, 600, 601)
    is_in_range = make_time_test(since, until)
    assert [is_in_range(MIDNIGHT + offset) for offset in offsets] == [False, True, True, True, False]


@pytest.mark.parametrize(
    ("since", "until", "cause"),
    [
        ("01/04/2027 20:44", None, "day and the month"),
        ("04/01/07 20:44", None, "yy/MM/dd"),
        ("Jan  4 20:44:02", None, "no year"),
        ("Mon Jan 04 20:44:02 IST 2027", None, "IST does not identify"),
        ("14:30", "14:00", "swapped"),
        (None, "00:00", "24:00"),
        ("25:00", None, "not a time"),
        ("2027-01-05", "2027-01-04", "no time is both"),
    ],
)
def test_time_test_ambiguous_value_names_cause(since, until, cause):
    with pytest.raises(YarnsniffError, match=cause):
        make_time_test(since, until)


def test_time_test_local_zone_applies_and_repeated_hour_is_refused(set_time_zone):
    set_time_zone("CST6CDT,M3.2.0,M11.1.0")
    for value in ("27/01/04 14:44:02", "Mon Jan 04 14:44:02 CST 2027"):
        assert list(map(make_time_test(value, None), (TIMESTAMP - 1, TIMESTAMP))) == [False, True]
    with pytest.raises(YarnsniffError, match="daylight saving"):
        make_time_test("2027-11-07 01:30", None)


@pytest.mark.parametrize("until", ["24:00", "2027-01-04"])
def test_read_until_end_of_day_selects_every_call(until):
    assert len(list(read(SHELL, until=until))) == len(truth(SHELL))
    assert run("read", "--until", until, SHELL).stdout.count("\n") == len(truth(SHELL))
