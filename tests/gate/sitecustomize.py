"""The side of `tests.support.Gate` that Python loads into each process that has this folder on its path."""

import os
import re
import time

from scaling.devices import signals
from scaling.io import storage

FOLDER, PATTERN = os.environ["SCALING_TEST_GATE"], os.environ["SCALING_TEST_GATE_AFTER"]
write_bytes = storage.write_bytes


def write_and_wait(path, data):
    write_bytes(path, data)
    is_awaited = re.search(PATTERN, f"{path} {data[:200].decode(errors='replace')}", re.DOTALL)
    if is_awaited and storage.create(f"{FOLDER}/reached", b""):
        while not (os.path.exists(f"{FOLDER}/open") or signals.stop_requested()):
            time.sleep(0.01)


storage.write_bytes = write_and_wait
