import io
import json

import pandas as pd
import pytest

from scaling.data.store import TokenStore
from scaling.errors import InputError
from scaling.io import storage
from tests import bucket
from tests.data.test_prepare import preparation
from tests.support import Gate, finish, prose, run, start, wait_until, write_jsonl, write_study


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
        objects, copies = {name: found[0] for name, found in server.objects.items()}, server.copies
        write_jsonl(tmp_path / "corpus.jsonl", prose(seed=1))
        run("prepare", study, "--out", "gs://bucket/my study", "--stale", "redo", **options)
    for name in (name for name in objects if name.startswith(("my study/runs/", "my study/tokens/"))):
        assert server.objects[name.replace("my study", "my study/set-aside/1")][0] == objects[name]
    assert not any(name.startswith("my study/runs/") or "-new/" in name for name in server.objects)
    assert [(row["state"], row["restarts"]) for row in states] == [("done", 1), ("done", 0)]
    table = pd.read_csv(io.BytesIO(server.objects["my study/results.csv"][0]))
    assert list(table.loss) == list(pd.read_csv(tmp_path / "disk/results.csv").loss)
    assert "my study/report.html" in server.objects
    assert len({name.split("/")[4].removesuffix(".json") for name in objects if "/checkpoints/0" in name}) == 2
    assert copies == 0


@pytest.mark.parametrize("pattern", ["*/*.txt", "a/*.txt", "**/[b].txt"])
def test_a_pattern_inside_a_folder_whose_name_looks_like_one(tmp_path, pattern):
    storage.write_bytes(path := tmp_path / "texts [2]/a/b.txt", b"")
    storage.write_bytes(tmp_path / "texts 2/a/b.txt", b"")
    assert storage.matching(tmp_path / "texts [2]" / pattern) == [str(path)]


def test_a_store_in_a_bucket_is_checked_by_size_and_then_by_digest(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", prose(20))
    preparation(tmp_path, sources="a.jsonl").build(place := f"memory://{tmp_path.name}")
    store = TokenStore.open(place)
    store.check()
    (shard,), content = store.train[0], store.content(store.train[0][0])
    storage.write_bytes(storage.join(place, shard.file), content[::-1])
    with pytest.raises(InputError, match="damaged"):
        store.read([(shard, 0)], 8)
    storage.write_bytes(storage.join(place, shard.file), content[:-2])
    with pytest.raises(InputError, match="cut short"):
        store.check()
