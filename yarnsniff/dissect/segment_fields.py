"""Indexes of the fields of a `Segment`, which is a plain tuple because one is created for each packet."""

from typing import Final

FLOW: Final = 0
SEQUENCE: Final = 1
ACK_NUMBER: Final = 2
FLAGS: Final = 3
PAYLOAD: Final = 4
TRUNCATED_SIZE: Final = 5  # payload bytes beyond the snap length
TIME: Final = 6
PACKET_NUMBER: Final = 7
