import os

import pandas as pd
import psutil
import pytest

import circuit_probe as cp
from circuit_probe.inputs.files.atomic import check_writable, replacing, user_path
from circuit_probe.inputs.files.user_tables import read_prompt_file

TABLE = pd.DataFrame({"x": [1]})


@pytest.mark.parametrize(
    "use", [user_path, check_writable, cp.read_table, cp.read_task, read_prompt_file]
)
@pytest.mark.parametrize(
    "path", ["~nobody-here/x.csv", "a\0.csv", "x" * 5000 + ".csv", None], ids=range(4)
)
def test_what_cannot_be_a_path_is_bad_input(use, path):
    with pytest.raises(cp.InputError, match="path"):
        use(path)


def test_a_file_that_could_not_be_written_is_refused_first(tmp_path):
    check_writable(tmp_path / "new" / "t.csv")
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    with pytest.raises(cp.InputError, match=r"Cannot write .*t\.csv"):
        check_writable(tmp_path / "file" / "t.csv")
    with pytest.raises(cp.InputError, match="is a folder"):
        check_writable(tmp_path)


def test_drafts_of_dead_writers_are_cleared_and_others_are_kept(tmp_path):
    unused = next(pid for pid in range(10**6, 10**7) if not psutil.pid_exists(pid))
    with replacing(tmp_path / "slow.csv") as live:
        dead = live.with_name(live.name.replace(f"-{os.getpid()}-", f"-{unused}-"))
        elsewhere, old = (tmp_path / f".00000000-1-{digit * 32}.partial" for digit in "01")
        for draft in (dead, elsewhere, old, tmp_path / ".mine.partial"):
            draft.touch()
        os.utime(old, (0, 0))
        cp.export(TABLE, tmp_path / "t.csv")
        left = {path.name for path in tmp_path.glob(".*")}
        assert left == {live.name, elsewhere.name, ".mine.partial"}
