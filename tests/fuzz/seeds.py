#!/usr/bin/env python3
"""Writes whole conversations for the fuzzers to start from: seeds.py CORPUS_DIR"""

import sys
from pathlib import Path
from struct import pack


def number(value: int) -> bytes:
    return pack("<q", value)


def string(text: bytes) -> bytes:
    return number(len(text)) + text


def store_requests() -> list[bytes]:
    key, value, one = string(b"k"), string(b"7"), number(1)
    wait, barrier = b"\x06" + one + key, b"\x12" + key + number(2)
    conversations = [
        [wait, b"\x01" + key + value, b"\x0a" + one + key, b"\x08" + key],
        [wait, wait, b"\x0e" + key + value, b"\x0f" + key, b"\x0c"],
        [barrier, barrier, b"\x04" + key + one, b"\x11"],
        [wait, b"\x02" + key + string(b"") + value, b"\x09" + key + value],
    ]
    return [
        b"\0" + b"".join(bytes([client, len(sent)]) + sent for client, sent in enumerate(requests))
        for requests in conversations
    ]


def store_replies() -> list[bytes]:
    greeting, ready, one = b"tsum\1", b"\0", number(1)
    entry = string(b"G" + pack("<i", 3) + number(2))
    others = entry + ready + entry + ready + entry + entry + one + b"\0\1\0" + b"tsum"
    return [
        b"\0" + greeting + one + others,
        b"\0" + greeting + number(2) + ready + entry + others,
        b"\x80" + greeting + one + ready + string(one) + one + one + others,
        b"\0" + greeting + one + string(b"X") + ready + string(one + pack("<i", 5) + b"why"),
        b"\1" + greeting + one + string(one) + ready + string(b"welcome") + one,
        b"\2" + greeting + number(0) + one + ready + string(one) + string(b"T") + one,
    ]


HELLO, LINKED, GONE, VERDICT, SUSPECT, ALIVE, MAIL, TOPIC, QUESTION, ANSWER = 0, *range(4, 13)
JOIN, PROPOSE, ACCEPT, COMMIT, JOINERS, UNDECIDED, COMPLETED, INFORMED = range(13, 21)


def note(link: int, kind: int, body: bytes) -> bytes:
    given = body.rstrip(b"\0")
    return bytes([link, kind, len(body), len(given)]) + given


def signature(kind: int, count: int = 0) -> bytes:
    return pack("<qqiB3x", count, 0, 0, kind)


def frame(link: int, serial: int, kind: int, size: int) -> bytes:
    return note(link, TOPIC, number(0) + signature(0, size) + pack("<qii", kind << 56, serial, 0))


def answer(rank: int, kind: int, peer: int) -> bytes:
    call = signature(kind, rank) + pack("<qqi4B", 1, 0, peer, 1, 0, 1, 0)
    return note(rank, ANSWER, pack("<qiiqq", 1, rank, -1, 0, 0) + 3 * call + number(0))


def control() -> list[bytes]:
    calls_grow, calls_shrink, time_passes = 0x08, 0x40, 0x80
    motion, suspicion = pack("<qiiq", 0, 0, 1, 1 << 50), pack("<iiq", 0, 0, 1)
    rank_0_is_lost = note(2 | calls_shrink, GONE, pack("<ihh48x", 0, 3, 0))
    rank_0_is_accused = note(2, GONE, pack("<ihhq40x", 0, 3, 1, 1 << 30))
    aborted = note(3, VERDICT, pack("<i96x", 7) + b"why")
    conversations = [
        [
            note(1, HELLO, bytes(16) + pack("<iiq", 2, 1, 2)),
            note(2, QUESTION, pack("<3q", 2, 1, 1)),
        ],
        [answer(0, 1, 2), answer(2, 1, 0), answer(3, 4, 0)],
        [note(calls_shrink, PROPOSE, motion), note(0, COMMIT, pack("<qiiq", 0, 0, 4, 0))],
        [rank_0_is_lost, *(note(r, kind, motion) for kind in (JOIN, ACCEPT) for r in (2, 3))],
        [note(2, SUSPECT, suspicion), rank_0_is_accused, note(3 | time_passes, ALIVE, suspicion)],
        [note(calls_grow, JOINERS, number(1) + bytes(112)), aborted, note(0, COMPLETED, number(1))],
        [note(0, UNDECIDED, number(1)), note(0, INFORMED, bytes([8, 0, 1, 8]))],
        [note(0, LINKED, bytes(112)), note(0, MAIL, number(7))],
        [frame(2, 1, 1, 0), frame(2, 0, 0, 0), frame(2, 2, 4, 0), frame(2, 3, 5, 0)],
        [note(3, TOPIC, number(1) + b"\1no UCX"), aborted],
    ]
    return [b"".join(notes) for notes in conversations]


for target in (store_requests, store_replies, control):
    folder = Path(sys.argv[1], target.__name__)
    folder.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(target()):
        (folder / f"seed-{index}").write_bytes(seed)
