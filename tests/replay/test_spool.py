"""The disk-backed collections behave like the built-in ones, and do not keep their items in memory."""

import random
import tracemalloc
from dataclasses import dataclass

import pytest

from yarnsniff.replay.spool import MappedSequence, SpooledDict, SpooledGroups, SpooledList, cache_loaded_items


@dataclass
class Holder:
    items: object


def test_spooled_list_access_equals_list():
    items = [None, "x" * 5000, {"a": [1.5]}, b"\x80", 0]
    spooled = SpooledList(items)
    spooled[-1] = items[-1] = "changed"
    assert (list(spooled), list(reversed(spooled)), spooled[-2]) == (items, items[::-1], items[-2])
    assert spooled[1:4] == tuple(items[1:4])
    assert spooled == tuple(items) and spooled != items[:-1] and spooled != items[::-1]
    with pytest.raises(IndexError):
        spooled[len(items)]


def test_spooled_groups_stored_and_pending_items_keep_order():
    groups = SpooledGroups()
    for number in range(1234):
        groups.append(number % 3, number, size=2000)
    assert [list(groups.iter_items(key)) for key in range(4)] == [
        *(list(range(key, 1234, 3)) for key in range(3)),
        [],
    ]


def test_from_default_unset_index_gives_default():
    spooled = SpooledList.from_default("default", 3)
    spooled[1] = "set"
    assert list(spooled) == ["default", "set", "default"]


def test_from_unsorted_equal_keys_keep_order():
    generator = random.Random(1)
    items = [(generator.choice([0, 0.5, 1, 10, 9.5]), generator.random()) for _ in range(200)]
    assert SpooledList.from_unsorted(items, lambda item: item[0]) == sorted(items, key=lambda item: item[0])


def test_spooled_dict_referenced_value_keeps_identity_and_nested_list():
    spooled = SpooledDict()
    spooled["a"] = Holder(MappedSequence(abs, SpooledList([-1, 2])))
    value = spooled["a"]
    assert spooled["a"] is value and list(value.items) == [1, 2]
    assert (list(spooled), spooled.get("b")) == (["a"], None)


def test_cache_loaded_items_ends_with_block():
    spooled = SpooledList([Holder(1)])
    with cache_loaded_items():
        assert spooled[0] is spooled[0]
    assert spooled[0] is not spooled[0]


def test_spooled_list_large_content_is_not_in_memory():
    tracemalloc.start()
    try:
        spooled = SpooledList(f"{number:>10000}" for number in range(1000))
        assert sum(map(int, spooled)) == 499_500
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
