"""Fuzzes an Avro protocol and a call that uses it. Mutating frames would invalidate the protocol's hash.

An input is a line of protocol JSON, then a method name, a request and a result, separated by SEPARATOR.
"""

import hashlib

import orjson

from tests.fuzz import rpc
from tests.support import CAPTURES, ROOT
from yarnsniff import read
from yarnsniff.schema.byte_reader import encode_blob
from yarnsniff.schema.encoding import encode_varint

BUFFER_LIST = b"\x00\x36org.apache.hadoop.ipc.AvroRpcEngine$BufferListWritable" * 2


def _encode_avro_bytes(data):
    return encode_varint(2 * len(data)) + data


def _encode_buffer_list(data):
    return BUFFER_LIST + b"\0\0\0\1" + encode_blob(data)


def run(data):
    protocol, _, call_parts = data.partition(b"\n")
    method, request, result, *_ = [*call_parts.split(rpc.SEPARATOR), b"", b""]
    md5 = hashlib.md5(protocol).digest()
    handshake = md5 + b"\2" + _encode_avro_bytes(protocol) + md5 + b"\0"
    call = b"\0\0\0\1\0\4call\0\0\0\1" + _encode_buffer_list(
        handshake + b"\0" + _encode_avro_bytes(method) + request
    )
    response = b"\0\0\0\1\0\0\0\0" + _encode_buffer_list(bytes(5) + result)
    sends = [(0, rpc.FROM_CLIENT, encode_blob(call)), (0, 0, response)]
    return rpc.run(rpc.encode_transcript(rpc.ANALYZE * (len(data) % 2), sends))


def iter_seeds():
    lines = (ROOT / "yarnsniff/schema/eras/avro.jsonl").read_bytes().splitlines()
    protocols = [orjson.loads(orjson.loads(line)["json"]) for line in lines]
    calls = {(call.method, call.status): call for call in read(CAPTURES / "legacy/mr279-avro-v4.pcap")}
    for call in calls.values():
        for protocol in protocols:
            if (
                (message := protocol["messages"].get(call.method))
                and call.rpc_response
                and call.rpc_response.avro_result
            ):
                _, failure = call.rpc_response.avro_result
                result = b"\0" + call.response_body if failure is None else b"\1" + failure
                line = orjson.dumps(protocol | {"messages": {call.method: message}})
                yield line + b"\n" + rpc.SEPARATOR.join([call.method.encode(), call.request_body, result])
