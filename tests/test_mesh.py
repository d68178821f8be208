from types import SimpleNamespace

import numpy as np
import pytest

from scaling.devices.backend import Backend
from scaling.devices.mesh import device_grid, make_mesh
from scaling.model import Model
from scaling.spec.shapes import build_model
from scaling.train.feeding import place_rows
from scaling.train.step import Trainer
from tests.support import ADAMW, mesh_config


@pytest.mark.parametrize(
    ("shape", "nodes_along"), [((4, 4, 2), [4, 1, 1]), ((2, 4, 4), [2, 2, 1]), ((1, 4, 8), [1, 4, 1])]
)
def test_only_the_quietest_axes_cross_nodes(shape, nodes_along):
    gpus = [SimpleNamespace(id=n, platform="gpu", device_kind="H100", slice_index=n % 4) for n in range(32)]
    nodes = np.vectorize(lambda device: device.slice_index)(device_grid(shape, gpus))
    assert [np.apply_along_axis(lambda line: len(set(line)), axis, nodes).max() for axis in range(3)] == nodes_along


def test_devices_along_the_tensor_axis_get_the_same_rows_from_one_read():
    model = Model(build_model("gpt2", width=32, vocab=9, context=4), Backend("cpu", "float32"))
    mesh, reads = make_mesh(mesh_config(2, 2, 2)), []

    def read(numbers):
        reads.append(numbers.tolist())
        return np.broadcast_to(numbers[:, None, None], (len(numbers), 2, 4))

    batch = place_rows(Trainer(model, ADAMW, mesh), read, np.arange(8).reshape(2, 4))
    rows = {shard.device: shard.data[:, 0, 0, 0].tolist() for shard in batch.addressable_shards}
    assert [rows[device] for device in mesh.devices.flat] == [[part, part + 4] for part in range(4) for _ in range(2)]
    assert reads == [list(range(8))]
