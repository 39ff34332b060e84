import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from requant.execute.cache import Cache


def roomy(folder):
    return Cache(folder, most_bytes=2**20)


def never():
    pytest.fail("the entry was made again")


def test_an_entry_is_made_once(tmp_path):
    assert roomy(tmp_path / "new").get("f", lambda: b"code") == b"code"
    assert roomy(tmp_path / "new").get("f", never) == b"code"


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_replaced(tmp_path, damage):
    cache = roomy(tmp_path)
    cache.get("f", lambda: b"code")
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.get("f", lambda: b"again") == b"again"
    assert cache.get("f", never) == b"again"


def test_an_entry_under_another_name_is_not_taken(tmp_path):
    roomy(tmp_path).get("f", lambda: b"code of f")
    (tmp_path / "f.code").rename(tmp_path / "g.code")
    assert roomy(tmp_path).get("g", lambda: b"code of g") == b"code of g"


def test_a_folder_that_cannot_be_made_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    assert roomy(tmp_path / "file" / "cache").get("f", lambda: b"code") == b"code"


def test_the_longest_unused_go_first(tmp_path):
    cache = Cache(tmp_path, most_bytes=3500)
    (tmp_path / "notes.txt").write_bytes(bytes(9000))
    for age, name in enumerate("abc"):
        cache.get(name, lambda: bytes(1000))
        os.utime(tmp_path / f"{name}.code", (age, age))
    cache.get("a", never)
    cache.get("d", lambda: bytes(1000))
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["a", "c", "d", "notes"]


def test_writers_at_once_see_only_whole_entries(tmp_path):
    def get(number):
        code = bytes([number % 5]) * 50_000
        return Cache(tmp_path, most_bytes=120_000).get(f"f{number % 5}", lambda: code) == code

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(get, range(200)))


def test_a_second_process_compiles_nothing(tmp_path):
    check = (
        "from tests.support.engines import *; b = Layers();"
        "checked_plan(b.finish([b.conv(b.picture(4, 4, 4), 8)]))"
    )
    no_compiler = "from requant.execute.codegen import machine; del machine.compile_object;"
    variables = {"REQUANT_CACHE": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    for script in (check, no_compiler + check):
        subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)
