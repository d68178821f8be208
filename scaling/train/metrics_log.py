"""A run's metrics, as JSON Lines and for TensorBoard."""

import os
import tempfile
import time
from pathlib import Path

from scaling.io import storage
from scaling.runs.records import Record, RunFolder

_EVENTS = "events.out.tfevents."


class MetricsLog:
    """Holds the rows up to the step that the run resumes from, so that each step is logged once."""

    def __init__(self, run: RunFolder, step: int, writes: bool) -> None:
        self._run, self._writes = run, writes
        self.rows = [row for row in run.metrics() if row["step"] <= step]
        self._unflushed: list[Record] = []
        for name in storage.names_in(run.file("tensorboard")) if writes else []:
            if name.startswith(_EVENTS) and int(name.split(".")[-2]) > step:
                storage.remove(run.file("tensorboard", name))

    def amend(self, values: Record) -> None:
        """Adds to the last row, which may be on disk already."""
        self.rows[-1] |= values
        self._unflushed.append({"step": self.rows[-1]["step"], **values})

    def add(self, row: Record) -> None:
        self.rows.append(row)
        self._unflushed.append(dict(row))

    def flush(self) -> None:
        """A bucket cannot append, so the JSON Lines are written anew and TensorBoard gets one more file."""
        fresh, self._unflushed = self._unflushed, []
        if fresh and self._writes:
            self._run.write_metrics(self.rows)
            name = f"{_EVENTS}{fresh[-1]['step']:010}.{len(self.rows[-1]):03}"  # an amended row has more values
            storage.write_bytes(self._run.file("tensorboard", name), _events(fresh))


def _events(rows: list[Record]) -> bytes:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import RecordWriter

    with tempfile.TemporaryDirectory() as folder:
        writer = RecordWriter(path := os.path.join(folder, "events"))
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        for row in rows:
            values = [{"tag": tag, "simple_value": value} for tag, value in row.items() if tag != "step"]
            writer.write(Event(wall_time=time.time(), step=row["step"], summary={"value": values}).SerializeToString())
        writer.close()
        return Path(path).read_bytes()
