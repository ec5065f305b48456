"""Decryption of real encrypted captures with their keytabs."""

import subprocess
import sys
from base64 import b64encode
from collections import Counter
from types import SimpleNamespace

import pytest

import yarnsniff
from tests.dissect.traffic import assert_subset, dissect, load_expected_calls, load_segments
from tests.support import CANARY, CAPTURES, comparable, json_lines, run
from yarnsniff.capture.segment import SYN
from yarnsniff.dissect import Call, Dissector, key_store
from yarnsniff.schema import load_era
from yarnsniff.wire.events import WrappedMessage
from yarnsniff.wire.sasl import unwrap_errors
from yarnsniff.wire.sasl.keytab import MAGIC, parse_keytab
from yarnsniff.yarn.tokens import parse_token_identifier

PRIVACY = "3.4.2-kerberos-privacy.pcap"
KEYTAB = CAPTURES / "3.4.2-kerberos-privacy.yarn.keytab"
SECURED = CAPTURES / "secured"
ENCTYPES = sorted(path.stem for path in SECURED.glob("*.pcap"))
ENTRIES = parse_keytab(KEYTAB.read_bytes())
LOCALIZER_MESSAGE_COUNT = 18
DECRYPTED_CALL_COUNT = 51


def count_undecrypted(counters):
    """Return the number of messages that were not decrypted, by reason."""
    start = "messages not decrypted: "
    return {
        text.removeprefix(start): count for text, count in counters.problems.items() if text.startswith(start)
    }


def decrypt_calls(segments, keytab=KEYTAB, **options):
    dissector = Dissector(show_secrets=True, keytabs=[keytab] if keytab else [], **options)
    calls = [result for result in dissect(segments, dissector=dissector) if isinstance(result, Call)]
    return calls, count_undecrypted(dissector.counters)


def store_keys(store, call):
    store.collect_keys(call)
    store.add_keys(store.take_found_keys()[0])


def list_complete_calls(calls):
    return [call for call in calls if not call.problem and call.rpc_response]


def list_token_spans(name, keytab, port):
    """Return the last payload span of each wrapped token that a client sent to `port`."""
    messages = []
    decrypt_calls(load_segments(name), keytab, on_message=messages.append)
    return [
        message.payload_spans[-1]
        for message in messages
        if type(message.event) is WrappedMessage
        and message.from_client
        and message.connection.server.endswith(port)
    ]


def flip_bit(segments, span, offset_from_end):
    segment = segments[span.packet_number - 1]
    payload = bytearray(segment.payload)
    payload[span.end - offset_from_end] ^= 1
    return [
        *segments[: span.packet_number - 1],
        segment._replace(payload=bytes(payload)),
        *segments[span.packet_number :],
    ]


def write_modified_keytab(directory, change, gap=b""):
    """Write the real keytab with `change` applied to each entry, in ktutil's format, and return its path."""

    def add_length_prefix(data, size=2):
        return len(data).to_bytes(size, "big") + data

    records = []
    for entry in ENTRIES:
        entry = SimpleNamespace(**vars(entry) | change)
        name, realm = entry.principal.encode().split(b"@")
        names = b"\0\2" + b"".join(map(add_length_prefix, [realm, *name.split(b"/")]))
        key = bytes([entry.version % 256, 0, entry.enctype]) + add_length_prefix(
            entry.key[:: change.get("step", 1)]
        )
        records.append(add_length_prefix(names + bytes(8) + key + entry.version.to_bytes(4, "big"), 4))
    path = directory / "changed.keytab"
    path.write_bytes(MAGIC + gap.join(records))
    return path


def test_read_keytab_decrypts_all_but_localizer():
    result = run("read", "--json", "--show-secrets", "--keytab", KEYTAB, CAPTURES / PRIVACY)
    expected = {
        key: call for key, call in load_expected_calls(PRIVACY).items() if not key[1].endswith(":8040")
    }
    assert len(load_expected_calls(PRIVACY)) - len(expected) == 9
    assert comparable(json_lines(result.stdout)) == expected
    assert f"{LOCALIZER_MESSAGE_COUNT}  messages not decrypted: {unwrap_errors.NO_PASSWORD}" in result.stderr


def test_read_without_keytab_yields_no_call_and_imports_no_cipher():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "yarnsniff", "read", "--json", CAPTURES / PRIVACY],
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (0, "")
    assert unwrap_errors.NO_KEYTAB in result.stderr
    assert " scapy" not in result.stderr and " cryptography" not in result.stderr


def test_read_keytab_output_contains_no_key():
    reader = yarnsniff.read(CAPTURES / PRIVACY, keytabs=[KEYTAB])
    output = "".join(f"{call.to_dict()} {call.summary} {call.connection}" for call in reader) + repr(ENTRIES)
    store = reader.dissector._key_store
    collected_keys = [
        key for cache in (store._passwords, store._master_keys) for key, *_ in cache._entries.values()
    ]
    assert len(collected_keys) >= 4
    for key in [*collected_keys, *(entry.key for entry in ENTRIES)]:
        assert not any(form in output for form in (b64encode(key).decode(), key.hex(), repr(key)))
    assert CANARY not in output


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"principal": "yarn/elsewhere@LAB.EXAMPLE"}, unwrap_errors.NO_KEY),
        ({"enctype": 23}, unwrap_errors.NO_KEY),
        ({"step": -1, "version": 300}, unwrap_errors.WRONG_KEY_VERSION),
        ({"step": -1}, unwrap_errors.WRONG_KEY),
        ({"key": b"short"}, unwrap_errors.WRONG_KEY),
    ],
)
def test_dissector_wrong_keytab_yields_no_call_and_counts_reason(tmp_path, change, reason):
    calls, reasons = decrypt_calls(load_segments(PRIVACY), write_modified_keytab(tmp_path, change))
    assert (calls, set(reasons)) == ([], {reason, unwrap_errors.NO_PASSWORD})


def test_read_keytab_with_removed_entries_and_wrong_versions_decrypts(tmp_path):
    removed = (-9).to_bytes(4, "big", signed=True) + bytes(9)
    keytabs = [SECURED / "mapreduce.keytab", write_modified_keytab(tmp_path, {"version": 77}, gap=removed)]
    assert len(list(yarnsniff.read(CAPTURES / PRIVACY, keytabs=keytabs))) == DECRYPTED_CALL_COUNT


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "No such file or directory"),
        (b"", "it contains no keys"),
        (MAGIC, "it contains no keys"),
        (b"\x05\x04 a ticket cache", "it is not a keytab"),
        (KEYTAB.read_bytes()[:-9], "it is truncated or corrupt"),
    ],
    ids=["missing", "empty", "no entries", "another file", "truncated"],
)
def test_read_invalid_keytab_prints_one_error_line(tmp_path, content, problem):
    path = tmp_path / "rm.keytab"
    if content is not None:
        path.write_bytes(content)
    result = run("read", "--keytab", path, CAPTURES / PRIVACY)
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert line.endswith(f"cannot use the keytab {path}: {problem}")


@pytest.mark.parametrize("name", ENCTYPES)
def test_dissector_each_enctype_decrypts_and_verifies_mac(name):
    capture, keytab = f"secured/{name}.pcap", SECURED / f"{name}.keytab"
    calls, reasons = decrypt_calls(load_segments(capture), keytab)
    assert not reasons and list_complete_calls(calls) == calls
    assert [call.method for call in calls[:3]] == ["registerNodeManager", "nodeHeartbeat", "nodeHeartbeat"]
    assert calls[0].request["node_id"]["port"] == 8041
    assert calls[0].connection.handshake.user == f"yarn/{calls[0].request['node_id']['host']}@LAB.EXAMPLE"

    calls_without_keytab, _ = decrypt_calls(load_segments(capture), None)
    expected = [] if name.endswith("privacy") else calls
    assert [call.to_dict() for call in calls_without_keytab] == [call.to_dict() for call in expected]

    heartbeat = list_token_spans(capture, keytab, ":8031")[-2]
    remaining_calls, reasons = decrypt_calls(flip_bit(load_segments(capture), heartbeat, 40), keytab)
    assert reasons == {unwrap_errors.BAD_MAC: 1}
    assert sum(bool(call.method) for call in remaining_calls) == len(calls) - 1


@pytest.mark.parametrize("port", [":8030", ":8031"], ids=["DIGEST-MD5", "GSSAPI"])
def test_dissector_corrupt_token_loses_only_its_call(port):
    span = list_token_spans(PRIVACY, KEYTAB, port)[2]
    calls, reasons = decrypt_calls(flip_bit(load_segments(PRIVACY), span, 40))
    assert reasons == {unwrap_errors.BAD_MAC: 1, unwrap_errors.NO_PASSWORD: LOCALIZER_MESSAGE_COUNT}
    assert sum(bool(call.method) for call in calls) == DECRYPTED_CALL_COUNT - 1
    assert_subset(calls, load_expected_calls(PRIVACY))


@pytest.mark.parametrize(
    ("port", "extra_loss_count"), [(":8030", 1), (":8031", 0)], ids=["DIGEST-MD5", "GSSAPI"]
)
def test_dissector_gap_in_encrypted_stream_resumes_decryption(port, extra_loss_count):
    segments = list(load_segments(PRIVACY))
    del segments[list_token_spans(PRIVACY, KEYTAB, port)[2].packet_number - 1]
    calls, reasons = decrypt_calls(segments)
    assert Counter(reasons) == Counter(
        {unwrap_errors.CAPTURE_GAP: extra_loss_count, unwrap_errors.NO_PASSWORD: LOCALIZER_MESSAGE_COUNT}
    )
    assert len(list_complete_calls(calls)) == DECRYPTED_CALL_COUNT - 1 - extra_loss_count
    assert_subset(calls, load_expected_calls(PRIVACY))


def test_dissector_mid_stream_encrypted_connection_reports_missing_handshake():
    start = list_token_spans(PRIVACY, KEYTAB, ":8030")[1].packet_number
    calls, reasons = decrypt_calls(load_segments(PRIVACY)[start:])
    assert (calls, set(reasons)) == ([], {unwrap_errors.NO_HANDSHAKE, unwrap_errors.NO_PASSWORD})


def test_dissector_corrupt_login_decrypts_nothing():
    segments = load_segments("secured/aes128-cts-hmac-sha1-96.privacy.pcap")
    keytab = SECURED / "aes128-cts-hmac-sha1-96.privacy.keytab"
    number, login = max(enumerate(segments, 1), key=lambda item: item[1].payload.count(b"LAB.EXAMPLE"))
    span = SimpleNamespace(packet_number=number, end=len(login.payload))
    found = set()
    for offset_from_end in range(60, len(login.payload) - 60, 7):
        calls, reasons = decrypt_calls(flip_bit(segments, span, offset_from_end), keytab)
        assert bool(calls) != bool(reasons)
        found |= set(reasons)
    assert {unwrap_errors.NO_HANDSHAKE, unwrap_errors.WRONG_KEY, unwrap_errors.NO_KEY} <= found


def group_token_identifiers(calls):
    """Return the token identifiers that authenticated the connections of `calls`, by kind."""
    found = {}
    for identifier in filter(None, (call.connection.handshake.token_identifier for call in calls)):
        found.setdefault(parse_token_identifier(identifier).kind, set()).add(identifier)
    return found


def test_read_mapreduce_job_decrypts_each_token_kind():
    reader = yarnsniff.read(SECURED / "mapreduce.pcap.xz", keytabs=[SECURED / "mapreduce.keytab"])
    results = list(reader.results())
    calls = [result for result in results if isinstance(result, Call)]
    kinds = {"delegation", "NMToken", "YARN_AM_RM_TOKEN", "YARN_CLIENT_TOKEN", "mapreduce.job"}
    assert set(group_token_identifiers(calls)) == kinds
    assert {"getClusterMetrics", "getJobReport", "getTask", "done"} <= {call.method for call in calls}
    assert {result.server[-4:] for result in results if result not in calls} == {"8040"}


def test_key_store_client_master_key_derives_token_password():
    calls = list(yarnsniff.read(SECURED / "mapreduce.pcap.xz", keytabs=[SECURED / "mapreduce.keytab"]))
    store = key_store.KeyStore([])
    store_keys(store, next(call for call in calls if call.method == "registerApplicationMaster"))
    reports = (call.response_type.parse(call.response_body) for call in calls if "nReport" in call.method)
    token = max(
        (report.application_report.client_to_am_token for report in reports), key=lambda token: token.password
    )
    assert token.password in store.iter_passwords(token.identifier)


def test_read_rolled_keys_decrypt_later_connections():
    reader = yarnsniff.read(SECURED / "rolled-keys.pcap.xz", keytabs=[SECURED / "rolled-keys.keytab"])
    used = group_token_identifiers(reader)
    node_token = load_era("v9").type("hadoop.yarn.NMTokenIdentifierProto")
    assert len({node_token.parse(identifier).keyId for identifier in used["NMToken"]}) == 2
    assert len(used["YARN_AM_RM_TOKEN"]) == 2
    assert not reader.problems


def test_read_decrypt_without_kerberos_needs_no_keytab():
    """The heartbeats start mid-stream, so their key is still buffered when the node is first called."""
    capture = SECURED / "no-kerberos.pcap.xz"
    assert unwrap_errors.NO_KEYTAB in run("read", capture).stderr
    result = run("read", "--json", "--decrypt", capture)
    methods = {call["method"] for call in json_lines(result.stdout)}
    assert {"startContainers", "registerApplicationMaster", "finishApplicationMaster"} <= methods
    assert "Not decoded" not in result.stderr


@pytest.mark.parametrize("name", ["mapreduce", "rolled-keys", "no-kerberos"])
def test_read_with_keys_is_independent_of_job_count(name):
    keys = ["--decrypt"] if name == "no-kerberos" else ["--keytab", SECURED / f"{name}.keytab"]
    baseline, *others = (
        run("read", "--json", "--jobs", jobs, *keys, SECURED / f"{name}.pcap.xz") for jobs in (1, 2, 5)
    )
    assert '"method":"allocate"' in baseline.stdout  # its password is in another encrypted connection
    assert [(other.stdout, other.stderr) for other in others] == [(baseline.stdout, baseline.stderr)] * 2


def assert_all_but_localizer_decrypted(segments):
    calls, reasons = decrypt_calls(segments)
    assert reasons == {unwrap_errors.NO_PASSWORD: LOCALIZER_MESSAGE_COUNT}
    assert len(list_complete_calls(calls)) == DECRYPTED_CALL_COUNT
    assert_subset(calls, load_expected_calls(PRIVACY))


def has_port(segment, port):
    return port.to_bytes(2) in (segment.flow[-4:-2], segment.flow[-2:])


def test_dissector_connection_before_its_password_is_decrypted():
    assert_all_but_localizer_decrypted(
        sorted(load_segments(PRIVACY), key=lambda each: not has_port(each, 8030))
    )


def delay_login(segments, is_last_to_precede):
    """Move the AM's login after the first later segment of its connection that the predicate accepts."""
    index = next(i for i, each in enumerate(segments) if has_port(each, 8030) and b"cnonce" in each.payload)
    login, later = segments[index], segments[index + 1 :]
    count = 1 + next(
        i for i, each in enumerate(later) if has_port(each, 8030) and is_last_to_precede(each, login)
    )
    return [*segments[:index], *later[:count], login._replace(time=later[count - 1].time), *later[count:]]


def test_dissector_request_before_its_login_is_decrypted():
    assert_all_but_localizer_decrypted(
        delay_login(load_segments(PRIVACY), lambda segment, login: segment.flow == login.flow)
    )


def test_dissector_response_before_its_login_loses_only_two_responses():
    """The second one is lost because triple DES needs the end of the first."""
    calls, reasons = decrypt_calls(
        delay_login(
            load_segments(PRIVACY),
            lambda segment, login: segment.flow != login.flow and b"rspauth" not in segment.payload,
        )
    )
    assert reasons == {unwrap_errors.NO_HANDSHAKE: 2, unwrap_errors.NO_PASSWORD: LOCALIZER_MESSAGE_COUNT}
    assert_subset(calls, load_expected_calls(PRIVACY))


def test_dissector_connection_replaced_before_end_of_batch_is_decrypted():
    segments = load_segments(PRIVACY)
    repeated = [segment._replace(time=segment.time + 3600) for segment in segments if segment.flags & SYN]
    assert_all_but_localizer_decrypted([*segments, *repeated])


@pytest.mark.parametrize("batch_size", [1, 7, 100])
def test_dissector_keys_of_earlier_batches_decrypt(batch_size):
    results = dissect(load_segments(PRIVACY), batch_size, Dissector(keytabs=[KEYTAB]))
    assert len(list_complete_calls(result for result in results if isinstance(result, Call))) == (
        DECRYPTED_CALL_COUNT
    )


def test_read_wrong_key_version_names_required_key(tmp_path):
    keytab = write_modified_keytab(tmp_path, {"step": -1, "version": 300})
    listing = run("read", "--keytab", keytab, CAPTURES / PRIVACY).stdout
    assert "yarn/rm.lab.example@LAB.EXAMPLE (aes256-cts-hmac-sha1-96, key version 2), not 300" in listing


@pytest.mark.parametrize("name", ["2.2.0-jobs.pcap", "2.10.2-mapreduce.pcapng"])
def test_key_store_old_release_heartbeat_key_derives_nm_token_password(name):
    store, tokens = key_store.KeyStore([]), []
    for call in yarnsniff.read(CAPTURES / name):
        if call.method == "nodeHeartbeat":
            store_keys(store, call)
        elif call.method == "allocate" and call.response_body:
            tokens += [entry.token for entry in call.response_type.parse(call.response_body).nm_tokens]
    assert tokens and all(token.password in store.iter_passwords(token.identifier) for token in tokens)


def test_key_store_over_limit_evicts_least_recently_used(monkeypatch):
    monkeypatch.setattr(key_store, "MAX_PASSWORD_COUNT", 10)
    store = key_store.KeyStore([])
    body_type = load_era("v9").type("hadoop.yarn.AllocateResponseProto")
    call = SimpleNamespace(
        operation=SimpleNamespace(era="v9"),
        request_type=None,
        request_body=None,
        packet_number=1,
        response_type=body_type,
    )
    for number in range(100):
        token = {"identifier": b"%d" % number, "password": b"password %d" % number}
        call.response_body = body_type.message_class(am_rm_token=token).SerializePartialToString()
        store_keys(store, call)
        assert list(store.iter_passwords(b"0")) == [b"password 0"]
    assert len(store) == 10
    assert (list(store.iter_passwords(b"1")), list(store.iter_passwords(b"99"))) == ([], [b"password 99"])
