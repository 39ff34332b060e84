import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from requant.backends.llvm.cache import Cache, name_for


def roomy(folder):
    return Cache(folder, most_bytes=2**20)


def test_an_entry_stays(tmp_path):
    assert roomy(tmp_path / "new").read("f") is None
    roomy(tmp_path / "new").write("f", b"code")
    assert roomy(tmp_path / "new").read("f") == b"code"


def test_a_name_tells_its_parts_apart():
    assert len({name_for("ab", "c"), name_for("a", "bc"), name_for("abc"), name_for("\udc80")}) == 4


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_replaced(tmp_path, damage):
    cache = roomy(tmp_path)
    cache.write("f", b"code")
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.read("f") is None
    cache.write("f", b"again")
    assert cache.read("f") == b"again"


def test_an_entry_under_another_name_is_not_taken(tmp_path):
    roomy(tmp_path).write("f", b"code of f")
    (tmp_path / "f.code").rename(tmp_path / "g.code")
    assert roomy(tmp_path).read("g") is None


def test_a_folder_that_cannot_be_made_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    cache = roomy(tmp_path / "file" / "cache")
    cache.write("f", b"code")
    assert cache.read("f") is None


def test_the_longest_unused_go_first(tmp_path):
    cache = Cache(tmp_path, most_bytes=3500)
    (tmp_path / "notes.txt").write_bytes(bytes(9000))
    for age, name in enumerate("abc"):
        cache.write(name, bytes(1000))
        os.utime(tmp_path / f"{name}.code", (age, age))
    assert cache.read("a")
    cache.write("d", bytes(1000))
    cache.write("too large", bytes(4000))
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "c", "d", "notes"]


def leave_a_model(folder):
    """As version 0.1 did."""
    (folder / "models").mkdir()
    for name in (f"f{'0' * 40}.code", ".requant-0123456789ab.tmp"):
        (folder / "models" / name).write_bytes(b"requant code 1\n" + bytes(32) + b"weights")


def test_what_is_not_ours_is_never_removed(tmp_path):
    leave_a_model(tmp_path)
    theirs = {tmp_path / name for name in ("a.code", "models/b.code", "models/c.tflite")}
    for path in theirs:
        path.write_bytes(bytes(9000))
    Cache(tmp_path, most_bytes=3500).write("f", b"code")
    assert set(tmp_path.rglob("*.*")) == {*theirs, tmp_path / "f.code"}


def test_writers_at_once_see_only_whole_entries(tmp_path):
    def write_and_read(number):
        cache, code = Cache(tmp_path, most_bytes=120_000), bytes([number % 5]) * 50_000
        cache.write(f"f{number % 5}", code)
        return cache.read(f"f{number % 5}") in (code, None)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(write_and_read, range(200)))
    entries = list(tmp_path.iterdir())
    assert entries
    assert all(roomy(tmp_path).read(path.stem) for path in entries)


def check_a_layer(folder, may_compile=True):
    """In a new process, which has no code but what is in `folder`."""
    script = (
        "from tests.helpers.engines import *; b = Layers();"
        "checked_plan(b.finish([b.conv(b.picture(4, 4, 4), 8)]))"
    )
    no_compiler = "from requant.backends.llvm import jit; del jit.compile_object;"
    script = script if may_compile else no_compiler + script
    variables = {"REQUANT_CACHE": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)


def test_a_process_that_compiles_removes_the_weights_that_were_left(tmp_path):
    leave_a_model(tmp_path)
    check_a_layer(tmp_path)
    assert not (tmp_path / "models").exists()


def test_a_second_process_compiles_nothing(tmp_path):
    check_a_layer(tmp_path)
    check_a_layer(tmp_path, may_compile=False)


def test_damaged_kernels_are_compiled_and_stored_again(tmp_path):
    check_a_layer(tmp_path)
    entries = list(tmp_path.glob("*.code"))
    assert entries
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-100])
    check_a_layer(tmp_path)
    check_a_layer(tmp_path, may_compile=False)


def test_kernels_run_where_none_can_be_stored(tmp_path):
    (tmp_path / "file").touch()
    check_a_layer(tmp_path / "file" / "cache")
