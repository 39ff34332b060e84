import os

import pytest

from requant.support.errors import OutputError
from requant.support.files import replacing, write_file, write_folder
from tests.helpers.needs import make_link


def test_an_interrupted_write_leaves_the_old_file_and_no_other(tmp_path):
    path = tmp_path / "model"
    path.write_bytes(b"old")

    def write():
        with replacing(path) as file:
            file.write(b"half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write()
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def test_a_link_is_written_through(tmp_path):
    make_link(tmp_path / "link", tmp_path / "real")
    write_file(tmp_path / "link", b"new")
    assert (tmp_path / "real").read_bytes() == b"new"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nowhere/model", "no folder"),
        (".", "is a folder"),
        ("x" * 300, "too long" if os.name == "posix" else "cannot write it"),
    ],
)
def test_an_unwritable_place_is_named_with_the_cause(tmp_path, name, cause):
    with pytest.raises(OutputError, match=cause):
        write_file(tmp_path / name, b"")
    assert not list(tmp_path.iterdir())


def test_a_folder_keeps_its_other_files_and_changes_whole_or_not_at_all(tmp_path):
    folder = tmp_path / "out"
    write_folder(folder, {"a": b"1", "notes": b"mine"})
    write_folder(folder, {"a": b"2"})
    (folder / "b").mkdir()
    with pytest.raises(OutputError):
        write_folder(folder, {"a": b"3", "b": b"3"})
    assert [(folder / name).read_bytes() for name in ("a", "notes")] == [b"2", b"mine"]
    assert list(tmp_path.iterdir()) == [folder]
