"""Results that are written to a symbolic link."""

import pytest

from warpsmith.base import files
from warpsmith.base.errors import InputError


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_stays_and_its_target_is_written(tmp_path, exists):
    (tmp_path / "kept").mkdir()
    link, target = tmp_path / "latest.py", tmp_path / "kept" / "kernel.py"
    link.symlink_to("kept/kernel.py")
    if exists:
        target.write_text("old")
    files.write_text(link, "new")
    assert link.is_symlink() and target.read_text() == "new"


def test_a_write_that_fails_leaves_a_links_target_whole(tmp_path):
    link, target = tmp_path / "latest.py", tmp_path / "kernel.py"
    target.write_text("old")
    link.symlink_to(target)
    with pytest.raises(KeyboardInterrupt), files.replacing(link) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert link.read_text() == "old" and set(tmp_path.iterdir()) == {link, target}


def test_a_link_into_a_missing_folder_is_refused_before_the_run(tmp_path):
    (link := tmp_path / "report.json").symlink_to("gone/report.json")
    with pytest.raises(InputError, match=r"there is no folder .*gone"):
        files.require_writable(link)
