"""Builds synthetic RPC connections for the export tests."""

from tests.capture.packets import START_MICROSECONDS, build_ethernet, build_ip, build_tcp, encode_pcap
from tests.support import CANARY
from yarnsniff.schema import load_era
from yarnsniff.wire import v9
from yarnsniff.wire.events import ConnectionContext, Response

CLIENT_ID, PROTOCOL = bytes(range(16)), "org.apache.hadoop.yarn.api.ApplicationClientProtocolPB"


class SyntheticConnection:
    """A TCP connection whose packets scapy builds."""

    def __init__(self, start=1000, packets=None):
        self.next_sequence, self.packets = {True: start, False: start + 900_000}, packets or []
        self.send(True, b"", "S")
        self.send(False, b"", "SA")

    def send(self, from_client, payload, flags="PA", retransmitted_size=0):
        self.next_sequence[from_client] -= retransmitted_size
        segment = build_tcp(
            payload, seq=self.next_sequence[from_client], ack=self.next_sequence[not from_client], flags=flags
        )
        packet = build_ip() if from_client else build_ip(src="10.0.0.2", dst="10.0.0.1")
        if not from_client:
            segment.sport, segment.dport = segment.dport, segment.sport
        self.packets.append(
            (START_MICROSECONDS + 1000 * len(self.packets), bytes(build_ethernet() / packet / segment))
        )
        self.next_sequence[from_client] += len(payload) + (flags[0] in "SF")
        return self

    def open(self):
        return self.send(True, v9.write_preamble(False) + build_context())

    def capture(self):
        return encode_pcap(self.packets, link_type=1)


def build_context():
    return v9.write_context(CLIENT_ID, ConnectionContext(PROTOCOL, "alice"))


def build_request(call_id, method="getClusterMetrics", body=b""):
    return v9.write_request(call_id, CLIENT_ID, PROTOCOL, method, body)


def build_response(call_id, body=b""):
    return v9.write_response(Response(call_id, 0, "SUCCESS", body, 0), CLIENT_ID)


def build_error_response(call_id, status, text):
    return v9.write_response(Response(call_id, 0, status, None, 0, "java.io.IOException", text), CLIENT_ID)


def build_submission(call_id, name="job"):
    launch = {"environment": [{"key": "A", "value": CANARY}], "command": [f"run  --with {CANARY} "]}
    fields = {"application_submission_context": {"application_name": name, "am_container_spec": launch}}
    return build_request(
        call_id,
        "submitApplication",
        load_era("v9").get_method(PROTOCOL, "submitApplication")[1].from_dict(fields),
    )
