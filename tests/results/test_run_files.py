import json

import pyarrow.parquet as pq
import pytest
from support import TIMING

import fedsim
from fedsim.results.perfetto import write_perfetto


def test_one_changed_byte_in_the_log_is_named(simulate):
    path = simulate(TIMING).folder / "attempts.parquet"
    metadata = pq.read_metadata(path)
    column = metadata.row_group(0).column(metadata.schema.names.index("ended"))
    content = bytearray(path.read_bytes())
    content[column.data_page_offset + column.total_compressed_size - 2] ^= 1
    path.write_bytes(content)
    for read in (lambda run: run.attempts, lambda run: list(run.attempt_batches("ended"))):
        with pytest.raises(fedsim.InputError, match=r"attempts\.parquet is damaged"):
            read(fedsim.load(path.parent))


def test_the_timelines_rounds_open_at_their_interval(simulate, tmp_path):
    write_perfetto(simulate(TIMING, {"server.round_interval": "1 h"}), tmp_path / "timeline.json")
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    assert [each["ts"] / 1e6 for each in events if each["name"].startswith("round")] == [0, 3600, 7200]
