import copy

from tests.analyze.helpers import read_calls
from yarnsniff.analyze.event_reader import EventReader
from yarnsniff.yarn.events import ContainerStatusReported


def test_read_events_of_repeated_heartbeat_has_statuses_once_for_each_connection():
    heartbeats = read_calls("3.4.2-shell.pcap", "nodeHeartbeat")
    call = next(each for each in heartbeats if "containersStatuses" in each.request["node_status"])
    reconnected = copy.copy(call)
    reconnected.connection = copy.copy(call.connection)
    reader, status_count = EventReader(), len(call.request["node_status"]["containersStatuses"])
    assert [
        sum(type(event) is ContainerStatusReported for event in reader.read_events(each))
        for each in (call, call, reconnected)
    ] == [status_count, 0, status_count]
