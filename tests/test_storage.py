import io
import json

import pandas as pd
import pytest

from scaling import storage
from tests import bucket
from tests.support import Gate, finish, run, start, wait_until, write_study


def test_a_whole_sweep_in_a_bucket_survives_a_kill_and_equals_one_on_disk(tmp_path):
    study = write_study(tmp_path, execution={"save_every": 10})
    run("sweep", study, "--out", tmp_path / "disk")
    with bucket.serve() as server:
        options = {"env": server.environment | {"XDG_CACHE_HOME": str(tmp_path / "cache")}}
        with Gate() as gate:
            process = start("sweep", study, "--out", "gs://bucket/my study", env=options["env"] | gate.env)
            wait_until(gate.is_reached, process)
            process.kill()
        finish(process, code=-9)
        assert "resuming at step" in run("sweep", study, "--out", "gs://bucket/my study", **options)[1]
        states = json.loads(run("status", "gs://bucket/my study", "--json", **options)[0])["runs"]
    assert [(row["state"], row["restarts"]) for row in states] == [("done", 1), ("done", 0)]
    table = pd.read_csv(io.BytesIO(server.objects["my study/results.csv"][0]))
    assert list(table.loss) == list(pd.read_csv(tmp_path / "disk/results.csv").loss)
    assert "my study/report.html" in server.objects
    assert len({name.split("/")[4].removesuffix(".json") for name in server.objects if "/checkpoints/0" in name}) == 2
    assert server.copies == 0


@pytest.mark.parametrize("pattern", ["*/*.txt", "a/*.txt", "**/[b].txt"])
def test_a_pattern_inside_a_folder_whose_name_looks_like_one(tmp_path, pattern):
    storage.write_bytes(path := tmp_path / "texts [2]/a/b.txt", b"")
    storage.write_bytes(tmp_path / "texts 2/a/b.txt", b"")
    assert storage.matching(tmp_path / "texts [2]" / pattern) == [str(path)]
