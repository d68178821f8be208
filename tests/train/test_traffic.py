import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from benchmarks import traffic
from scaling.devices.mesh import make_mesh
from tests.support import mesh_config


@pytest.mark.parametrize(
    ("preset", "optimizer", "mesh"),
    [
        *(("modern", "muon", mesh) for mesh in [(8, 1, 1), (1, 8, 1), (1, 1, 8), (2, 2, 2)]),
        ("gpt2", "adamw", (2, 2, 2)),
    ],
)
def test_a_mesh_sends_only_what_it_must(preset, optimizer, mesh, capfd):
    config = traffic.model_of(preset)
    ratio = traffic.sent(traffic.compiled_step(config, optimizer, mesh)) / traffic.on_paper(config, optimizer, mesh)
    assert 0.8 < ratio < 1.2
    assert "Involuntary" not in capfd.readouterr().err


def test_the_count_of_a_program_whose_traffic_is_known():
    def five_sums(x):
        return jax.lax.fori_loop(0, 5, lambda _, x: jax.lax.psum(jax.numpy.sin(x), "fsdp"), x)

    spec = PartitionSpec("fsdp")
    mapped = jax.shard_map(
        five_sums, mesh=make_mesh(mesh_config(2, 4, 1)), in_specs=spec, out_specs=spec, check_vma=False
    )
    program = jax.jit(mapped).lower(np.zeros(400, np.float32)).compile().as_text()
    assert traffic.sent(program) == 5 * 2 * 3 / 4 * 400
