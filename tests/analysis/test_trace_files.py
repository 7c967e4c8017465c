"""Reading traces: every spelling reads alike, and every bad file gets its cause."""

import gzip
import io
import json
import random
import tracemalloc
import zipfile

import pytest
from built_traces import ALL_REDUCE, Run, event, write
from hypothesis import given, settings
from hypothesis import strategies as st

from warpsmith import InputError
from warpsmith.analysis.diagnose import diagnose_files
from warpsmith.analysis.trace import columns, files, stream
from warpsmith.analysis.trace.events import Kind


def sample():
    run = Run()
    for _ in range(3):
        run.spend(900, "load_batch é")
        run.launch(40)
        run.launch(70, ALL_REDUCE)
        run.item()
    return run.events


EVENTS = sample()
TEXT = json.dumps({"schemaVersion": 1, "traceEvents": EVENTS, "after": [1]}, ensure_ascii=False)
OLD = {"kernel": "Kernel", "cuda_runtime": "Runtime", "gpu_memcpy": "Memcpy"}
SPELLINGS = {
    "gzipped": gzip.compress(TEXT.encode()),
    "gzipped in two parts": gzip.compress(TEXT[:99].encode()) + gzip.compress(TEXT[99:].encode()),
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "gzipped, with a mark": gzip.compress(TEXT.encode("utf-8-sig")),
    "UTF-16": TEXT.encode("utf-16"),
    "bare list": json.dumps(EVENTS).encode(),
    "unsorted": json.dumps(random.Random(0).sample(EVENTS, len(EVENTS))).encode(),
    "indented, CRLF": json.dumps(EVENTS, indent=2).replace("\n", "\r\n").encode(),
    "old categories": json.dumps(
        [it | {"cat": OLD.get(it["cat"], "Operator")} for it in EVENTS]
    ).encode(),
    "numbers as text": json.dumps([it | {"ts": str(it["ts"])} for it in EVENTS]).encode(),
    "C's infinity": TEXT.replace('"args": {"c', '"args": {"a": inf, "b": -nan, "c').encode(),
    "a Windows path": TEXT.replace("[1]", r'"C:\Users\u\x.json"').encode(),
    "a raw tab": TEXT.replace("[1]", '"a\tb"').encode(),
    "a stray byte": TEXT.encode().replace(b"[1]", b'"\xff"'),
    "a comma too many": json.dumps(EVENTS).replace("}]", "},]").encode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_read_alike(tmp_path, spelling):
    path = tmp_path / "trace.json"
    path.write_text(TEXT, encoding="utf-8")
    expected = diagnose_files([path])
    assert (expected.ranks[0].kernels, expected.ranks[0].collectives) == (6, 3)
    path.write_bytes(SPELLINGS[spelling])
    assert diagnose_files([path]).to_json() == expected.to_json()


VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text('},{]["\\ \n'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a},{"), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(VALUES, max_size=12), VALUES, st.integers(1, 90), st.sampled_from([None, 1]))
def test_the_stream_agrees_with_json_wherever_chunks_end(values, other, chunk, indent):
    events = [{"args": value} for value in values]
    text = json.dumps({"a": other, "traceEvents": events, "b": [{}, {}], "c": 1e10}, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, "_CHUNK", chunk)
        reader = stream.Stream(io.StringIO(text))
        assert [it for batch in reader.batches() for it in batch] == events
    assert reader.metadata == {"a": other, "b": [{}, {}], "c": 1e10}


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    text = json.dumps(
        {"a": [True, None, -1.5e-7, "é"], "traceEvents": EVENTS[:2], "b": 12}
    ).encode()
    for data, first in ((text, 1), (gzip.compress(text), 2)):
        for cut in range(first, len(data)):
            (tmp_path / "cut").write_bytes(data[:cut])
            with pytest.raises(InputError, match="it is truncated"):
                files.read(tmp_path / "cut")


def zipped():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("trace.json", TEXT)
    return file.getvalue()


BAD = {
    "it is empty": b" \n",
    "it is not JSON: it starts with 'Name,Time": b"Name,Time\nadd,3\n",
    r"no list named traceEvents \(its keys: model_type\)": b'{"model_type": "gpt2"}',
    "no operator, kernel or other event": b'[{"ph": "X", "cat": "blink", "ts": 1, "dur": 2}]',
    "3 entries are malformed": b"[1, 2, 3]",
    "a zip archive": zipped(),
    "Git LFS pointer": b"version https://git-lfs.example/spec/v1\n",
    "gzip data are damaged": gzip.compress(TEXT.encode())[:-8] + bytes(8),
    "line 3 is not valid JSON": b'[\n{},\n{"ph" "X"}, {}, {}, {}, {}, {}, {}]',
    "more follows the end of its JSON": (TEXT + TEXT).encode(),
    "nested too deeply": b"[" * 200_000,
    "overlong number": b"[" + b"1" * 5000 + b"]",
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_gets_its_cause(tmp_path, cause):
    (tmp_path / "bad.json").write_bytes(BAD[cause])
    with pytest.raises(InputError, match=rf"bad\.json.*{cause}"):
        files.read(tmp_path / "bad.json")


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [
        (columns, "MOST_EVENTS", "limit of 1 events"),
        (columns, "MOST_NAMES", "limit of 1 distinct names"),
        (columns, "MOST_NAME_TEXT", "limit of 1 characters in distinct names"),
        (columns, "MOST_LANES", "limit of 1 threads and streams"),
        (stream, "MOST_VALUE", "limit of 1 characters"),
    ],
)
def test_a_limit_stops_the_reading_at_once(tmp_path, monkeypatch, module, limit, message):
    monkeypatch.setattr(module, limit, 1)
    monkeypatch.setattr(stream, "_CHUNK", 500)
    (tmp_path / "t.json").write_text(TEXT[:-40], encoding="utf-8")  # the cut is never reached
    with pytest.raises(InputError, match=message):
        files.read(tmp_path / "t.json")


def test_an_endless_name_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "MOST_VALUE", 300_000)
    (tmp_path / "t.gz").write_bytes(gzip.compress(b'[{"name": "' + b"a" * 2_000_000))
    with pytest.raises(InputError, match="value on line 1 is past the limit of 300,000"):
        files.read(tmp_path / "t.gz")


def test_malformed_events_are_left_out_and_counted(tmp_path):
    good = event("kernel", ALL_REDUCE, 5, 2, correlation=1)
    changes = [{"ts": None}, {"dur": -1}, {"dur": float("nan")}, {"ts": 1e300}, {"name": 7}]
    changes += [{"tid": []}, {"args": [1]}, {"args": {"correlation": 2**70}}]
    trace = files.read(write(tmp_path / "t.json", [*(good | it for it in changes), "text", good]))
    assert (trace.kind.tolist(), trace.end.tolist()) == ([Kind.COLLECTIVE], [2])
    assert trace.notes == [f"{tmp_path / 't.json'}: left out 9 malformed events"]


@pytest.mark.parametrize("rank", [3, 3.0, "3"])
def test_what_the_file_says_of_itself(tmp_path, rank):
    devices = [{"id": 1, "name": "other"}, {"id": 0, "name": "AMD Instinct MI300X"}]
    about = {"distributedInfo": {"rank": rank, "world_size": 8}, "deviceProperties": devices}
    trace = files.read(write(tmp_path / "rank5.json", EVENTS, baseTimeNanoseconds=7, **about))
    assert (trace.rank, trace.world_size, trace.device) == (3, 8, "AMD Instinct MI300X")
    assert trace.origin_ns == 1000 * 1000 + 7


def test_a_folder(tmp_path):
    write(tmp_path / "rank-10.json", EVENTS)
    (tmp_path / "rank-2.json.gz").write_bytes(SPELLINGS["gzipped"])
    (tmp_path / "settings.json").write_text('{"rate": 1}')
    (tmp_path / "log.txt").write_text("started")
    report = diagnose_files([tmp_path, tmp_path / "rank-10.json"])
    assert [rank.rank for rank in report.ranks] == [2, 10]
    assert len(report.notes) == 1 and "settings.json is not a PyTorch" in report.notes[0]

    (tmp_path / "rank-3.json").write_text(TEXT[:200], encoding="utf-8")
    with pytest.raises(InputError, match=r"rank-3\.json: it is truncated"):
        diagnose_files([tmp_path])
    (tmp_path / "none").mkdir()
    with pytest.raises(InputError, match="there is no trace in"):
        diagnose_files([tmp_path / "none"])


def test_a_long_file_is_streamed_with_progress(tmp_path, monkeypatch):
    frames = [
        event(
            "python_function",
            f"<built-in method add of Tensor object at {at:#x}>",
            at,
            1,
            a="a" * 2000,
        )
        for at in range(5000)
    ]
    path, lines = write(tmp_path / "t.json", frames), []
    monkeypatch.setattr(files, "_PROGRESS_SECONDS", 0)
    tracemalloc.start()
    try:
        trace = files.read(path, lines.append)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4
    assert trace.names == ["<built-in method add of Tensor object>"]
    assert len(lines) > 10 and lines[-1] == "reading t.json: 100%, 5,000 events"
