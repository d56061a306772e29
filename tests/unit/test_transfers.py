"""Which changes of a connection's counters are a transfer."""

import errno

import pytest

from hangwatch.node.transfers import TransferWatch
from hangwatch.probes.tcp import Connection

KIB = 1024


def seen(*gains, but_ports=(), pause_s=1):
    """Return what the last reading shows. A gain is bytes and then packets, each out and in."""
    totals, found = [10**9, 10**9, 10**6, 10**6], None
    watch = TransferWatch(lambda: {7: Connection(40000, 443, *totals)})
    for turn, gain in enumerate([(0, 0, 0, 0), *gains]):
        totals[:] = map(sum, zip(totals, gain, strict=True))
        found = watch.since((turn - 1) * pause_s, turn * pause_s, but_ports).get(7)
    return found and ("bulk" if found.bulk else "stream")


@pytest.mark.parametrize(
    ("gain", "expected"),
    [
        pytest.param((20 * KIB, 0, 15, 0), "bulk", id="a slow upload"),
        pytest.param((400, 900 * KIB, 2, 700), "bulk", id="a download in ranges"),
        pytest.param((0, 3 * KIB, 0, 30), "stream", id="generated text"),
        pytest.param((0, 0, 0, 0), None, id="a stalled upload"),
        pytest.param((0, 80, 0, 10), None, id="keep-alives"),
        pytest.param((4 * KIB, 0, 10, 0), None, id="metrics"),
        pytest.param((90 * KIB, 4 * KIB, 900, 900), None, id="polling a store"),
        pytest.param((2 * KIB, 80 * KIB, 20, 60), None, id="polling a large status"),
        pytest.param((0, 4 * KIB, 0, 3), None, id="a poll's late answer"),
    ],
)
def test_a_transfer_moves_much_data_one_way(gain, expected):
    assert seen(gain) == expected


def test_a_burst_is_spread_over_the_silence_before_it():
    silence, burst = (0, 0, 0, 0), (100 * KIB, 200, 70, 1)
    assert seen(*[silence] * 2, burst) == "bulk"
    assert seen(*[silence] * 14, burst) is None


def test_a_transfer_that_has_stopped_no_longer_counts():
    assert seen((900 * KIB, 0, 600, 0), (0, 0, 0, 0)) is None


def test_nor_does_the_store_or_what_moved_while_nobody_looked():
    assert seen((10**8, 0, 600, 0), but_ports={443}) is None
    assert seen((10**8, 0, 600, 0), pause_s=60) is None


def test_a_new_connection_counts_from_zero_and_ranks_share_a_reading():
    readings = [{}, {7: Connection(40000, 443, 900 * KIB, 0, 600, 0)}]
    watch = TransferWatch(lambda: readings.pop(0))
    assert [list(watch.since(0, now, ())) for now in (1, 1.2, 2, 2.2)] == [[], [], [7], [7]]


def test_without_sock_diag_nothing_counts_and_the_log_says_so_once(caplog):
    def refuse():
        raise OSError(errno.EPROTONOSUPPORT, "Protocol not supported")

    watch = TransferWatch(refuse)
    with caplog.at_level("INFO", "hangwatch.node.transfers"):
        assert (watch.since(0, 1, ()), watch.since(1, 2, ()), watch.sent()) == ({}, {}, {})
    assert ["sock_diag" in message for message in caplog.messages] == [True]
