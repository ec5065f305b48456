import copy
import pickle

from tests.analyze.helpers import read_calls
from yarnsniff.analyze.call_transfer import ResultPacker, ResultUnpacker
from yarnsniff.dissect import Call, Dissector


def create_transfer():
    """Return a function that sends the results of one step, and returns the copies."""
    packer, unpacker = ResultPacker(), ResultUnpacker(Dissector())
    return lambda results: unpacker.unpack(pickle.loads(pickle.dumps(packer.pack(results))))


def create_call():
    """Return a call that has the only reference to its connection."""
    call = copy.copy(read_calls("3.4.2-shell.pcap", "submitApplication")[0])
    call.connection = copy.copy(call.connection)
    call.connection.close_time = None
    return call


def test_transfer_copies_every_slot_of_a_call():
    call = create_call()
    call.masked_bodies, call.recorded_problem = (b"request", b"response"), "a problem"
    [received] = create_transfer()([call])
    for name in set(Call.__slots__) - {"connection", "operation"}:
        assert getattr(received, name) == getattr(call, name)
    assert received.request_type is call.request_type


def test_transfer_in_two_steps_keeps_one_connection():
    transfer, call = create_transfer(), create_call()
    assert transfer([call])[0].connection is transfer([call])[0].connection


def test_transfer_of_close_after_last_call_updates_connection():
    transfer, call = create_transfer(), create_call()
    [received] = transfer([call])
    call.connection.close_time = 12.5
    del call
    transfer([])
    assert received.connection.close_time == 12.5


def test_packer_with_unreferenced_connection_frees_it():
    packer, call = ResultPacker(), create_call()
    assert packer.pack([call]).freed_connections == []
    del call
    assert packer.pack([]).freed_connections == [0]
