"""The model of TCP against the laws of steady loss, and against the kernel on the test bed."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

from fedsim.clock import SECOND
from fedsim.world.network import tcp

CUBIC, BBR = range(2)


def seconds(size, rate, round_trip, loss=0.0, control=CUBIC, draw=0):
    stall, steady, _ = tcp.send(size, rate, round_trip * SECOND, loss, tcp.INITIAL_WINDOW, control, draw)
    return stall / SECOND + size / steady


def test_the_example_in_the_manual():
    """Three flights wait for their acknowledgements, and the fourth has 70 segments."""
    segment = 1448 / 3.25e6
    assert seconds(200_000, 3.25e6, 0.04) == pytest.approx(3 * (0.04 + segment) + 68.1 * segment, abs=1e-4)


@pytest.mark.parametrize("loss", [0.001, 0.003, 0.01])
def test_on_a_short_path_cubic_has_the_rate_of_the_square_root_law(loss):
    """Mathis et al. 1997: C segments / (round trip x sqrt(loss)), with C from 1.22 to 1.31."""
    size = 100 * tcp.SEGMENT / loss
    time = np.mean([seconds(size, 1e9, 0.005, loss, draw=draw) for draw in range(7, 10**9, 5 * 10**7)])
    assert size / time * 0.005 * loss**0.5 / tcp.SEGMENT == pytest.approx(1.27, rel=0.12)


def test_on_a_long_path_cubic_has_the_window_of_its_rfc():
    """RFC 9438, for losses at even distances: 1.054 (round trip / loss)^0.75 segments."""
    size = 400 * tcp.SEGMENT / 1e-3
    window = size / seconds(size, 1e9, 1.0, 1e-3, draw=12345) / tcp.SEGMENT
    assert window == pytest.approx(1.054 * 1000**0.75, rel=0.25)


def test_bbr_fills_a_lossy_link():
    assert seconds(1e8, 1e7, 0.05, 0.01, BBR, 12345) == pytest.approx(10, rel=0.06)


@given(
    st.floats(1, 1e9),
    st.floats(100, 1e10),
    st.floats(0, 5),
    st.one_of(st.just(0.0), st.floats(1e-6, 0.5)),
    st.sampled_from([CUBIC, BBR]),
    st.integers(-(2**63), 2**63 - 1),
)
def test_no_transfer_beats_its_link_or_lasts_for_ever(size, rate, round_trip, loss, control, draw):
    time = seconds(size, rate, round_trip, loss, control, draw)
    assert size / rate * (1 - 1e-9) <= time <= 2 * size / rate + (size / tcp.SEGMENT + 5) * round_trip + 30


def benchmark(*arguments):
    words = [sys.executable, ROOT / "benchmarks/real_networks.py", *arguments]
    return subprocess.run(words, capture_output=True, text=True, timeout=900, check=True).stdout


def errors(table, pattern, folder):
    benchmark("compare", pattern, "--table", table, "--errors", folder / "errors.csv")
    return pd.read_csv(folder / "errors.csv").error.abs()


@pytest.mark.slow
def test_the_stored_measurements_are_predicted(tmp_path, preloaded):
    found = errors(ROOT / "benchmarks/testbed/measurements.csv", "^grid", tmp_path)
    assert len(found) >= 40
    assert found.median() <= 0.05
    assert found.quantile(0.9) <= 0.1


def has_test_bed():
    if not (os.geteuid() == 0 and os.path.exists("/dev/net/tun") and shutil.which("ip")):
        return False
    command = ["unshare", "--net", "ip", "tuntap", "add", "mode", "tun"]
    return subprocess.run(command, capture_output=True).returncode == 0


@pytest.mark.slow
def test_the_kernels_own_tcp_takes_the_predicted_time(tmp_path):
    """The paths are long and slow, so that the host's own speed hardly counts."""
    if not has_test_bed():
        pytest.skip("needs root, network namespaces and a TUN device")
    pattern = r"^grid: (300 ms.* 10 kB|150 ms, 1/4 Mbit/s, 50 kB|150 ms.* 100 kB), cubic(, TLS 1.3)?$"
    benchmark("measure", pattern, "--table", tmp_path / "measured.csv")
    found = errors(tmp_path / "measured.csv", pattern, tmp_path)
    assert len(found) == 3
    assert found.max() <= 0.1
