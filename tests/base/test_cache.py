import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from warpsmith.base import cache, settings


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPSMITH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def spawn():
    """Start Python processes that have the cache imported; any still running are killed."""
    started = []

    def start(code):
        text = "from warpsmith.base import cache\n" + textwrap.dedent(code)
        started.append(subprocess.Popen([sys.executable, "-c", text], stdout=subprocess.PIPE))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_the_folder_follows_the_environment(monkeypatch, folder):
    assert settings.cache_dir() == folder
    monkeypatch.delenv("WARPSMITH_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    assert settings.cache_dir() == folder / "warpsmith"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert settings.cache_dir() == Path.home() / ".cache" / "warpsmith"


def test_a_digest_knows_where_parts_end():
    assert len({cache.digest("ab", "c"), cache.digest("a", "bc"), cache.digest("abc")}) == 3


@pytest.mark.parametrize("key", ["plain", "../../up", "Ünï/code", "x" * 500, ""])
def test_any_key_round_trips_inside_the_folder(key, folder):
    value = {"tiles": [64, 128], "ms": 0.25, "name": "é\n"}
    assert cache.read("tuning", key) is None
    cache.write("tuning", key, value)
    assert cache.read("tuning", key) == value
    assert cache.read("other", key) is None
    (entry,) = folder.parent.rglob("*.json")
    assert entry.parent == folder / f"v{cache.FORMAT}" / "tuning"


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[:-2],
        lambda b: b.replace(b"[128]", b"[129]"),
        lambda b: b"\xff" + b,
    ],
)
def test_a_damaged_entry_is_missing_until_rewritten(damage, folder):
    cache.write("tuning", "key", [128])
    (entry,) = folder.rglob("*.json")
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.read("tuning", "key") is None
    cache.write("tuning", "key", [128])
    assert cache.read("tuning", "key") == [128]


def test_entries_of_another_format_are_not_read(monkeypatch):
    cache.write("tuning", "key", 1)
    monkeypatch.setattr(cache, "FORMAT", cache.FORMAT + 1)
    assert cache.read("tuning", "key") is None


def test_a_source_file_is_named_by_its_text_and_repaired():
    path = cache.source_file("x = 1\n")
    assert (path.parent.name, path.suffix) == ("kernels", ".py")
    assert cache.source_file("x = 2\n") != path
    path.write_text("x = ")
    assert cache.source_file("x = 1\n") == path
    assert path.read_text() == "x = 1\n"


def test_an_unwritable_folder_only_warns(folder):
    folder.write_text("a file stands where the folder should be")
    with pytest.warns(UserWarning, match="set WARPSMITH_CACHE_DIR"), cache.lock("tuning", "key"):
        cache.write("tuning", "key", 1)
        assert cache.source_file("x = 1\n").read_text() == "x = 1\n"
    assert cache.read("tuning", "key") is None


def test_locked_updates_from_several_processes_are_all_kept(spawn):
    code = """
        import time
        for _ in range(10):
            with cache.lock("count", "key"):
                seen = cache.read("count", "key") or 0
                time.sleep(0.01)
                cache.write("count", "key", seen + 1)
    """
    assert [process.wait(120) for process in [spawn(code) for _ in range(3)]] == [0, 0, 0]
    assert cache.read("count", "key") == 30


def test_a_reader_never_sees_half_of_an_entry(spawn):
    cache.write("big", "key", "a" * 500_000)
    code = "print(flush=True)\nwhile True: cache.write('big', 'key', {!r} * 500_000)"
    writers = [spawn(code.format(letter)) for letter in "bc"]
    for writer in writers:
        writer.stdout.readline()
    seen, reads, deadline = set(), 0, time.monotonic() + 60
    while (reads < 50 or not seen >= {"b", "c"}) and time.monotonic() < deadline:
        value = cache.read("big", "key")
        assert value == value[0] * 500_000
        seen.add(value[0])
        reads += 1
    assert seen >= {"b", "c"}


def test_a_writer_killed_in_mid_write_leaves_the_old_entry_and_no_lock(spawn, folder):
    cache.write("tuning", "key", "old")
    # The operating system ends the process once it has written 1,000 bytes of the file.
    victim = spawn("""
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with cache.lock("tuning", "key"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
            cache.write("tuning", "key", "new" * 1000)
    """)
    assert victim.wait(120) < 0
    (leftover,) = folder.rglob("*.partial")
    assert leftover.stat().st_size == 1000
    assert cache.read("tuning", "key") == "old"

    os.utime(leftover, (0, 0))
    heir = spawn("with cache.lock('tuning', 'key'): cache.write('tuning', 'key', 'new')")
    assert heir.wait(120) == 0
    assert cache.read("tuning", "key") == "new"
    assert not leftover.exists()
