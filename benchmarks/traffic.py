"""The bytes that one of 8 virtual devices sends in a compiled step, read from the program, beside a count on paper."""

import math
import re
from collections.abc import Iterator

import jax

from benchmarks import timing
from scaling.config import MeshConfig, ModelConfig, Part
from scaling.devices.backend import Backend
from scaling.devices.mesh import make_mesh
from scaling.model import Model
from scaling.spec.counts import count_parameters
from scaling.spec.shapes import build_model
from scaling.train.step import Trainer

Shape = tuple[int, int, int]
MESHES = [(8, 1, 1), (1, 8, 1), (1, 1, 8), (2, 4, 1), (2, 1, 4), (1, 4, 2), (2, 2, 2)]
MICRO_BATCHES, MICRO_BATCH = 4, 2


def model_of(preset: str) -> ModelConfig:
    return build_model(preset, layers=8, width=128, heads=8, vocab=512, context=64)


def others(devices: int) -> float:
    """The share of an array that each of a ring's devices sends, to gather or to scatter it."""
    return (devices - 1) / devices


def on_paper(config: ModelConfig, optimizer: str, mesh: Shape) -> float:
    data, fsdp, tensor = mesh
    counts, states = count_parameters(config), MICRO_BATCH * config.context * config.width
    blocks, tables = counts.nonembed, counts.total - counts.nonembed
    return 4 * (
        # The replicas add up their gradients once.
        2 * others(data) * counts.total / (fsdp * tensor)
        # A micro-batch gathers the blocks for each pass, and scatters every gradient. The tables are gathered once.
        + others(fsdp) * (MICRO_BATCHES * (3 * blocks + tables) + tables) / tensor
        # As in Megatron: two sums a layer in each pass, one for the embedding and one for the head.
        + 2 * others(tensor) * MICRO_BATCHES * (4 * config.layers + 2) * states
        # Muon deals each matrix to one device, and takes the result back to all that hold a part of it.
        + (optimizer == "muon") * (2 * others(fsdp * tensor) / data + others(data)) * blocks / (fsdp * tensor)
    )


def compiled_step(config: ModelConfig, optimizer: str, mesh: Shape) -> str:
    trainer = Trainer(
        Model(config, Backend("cpu", "float32")),
        Part(name=optimizer),
        make_mesh(MeshConfig(data=mesh[0], fsdp=mesh[1], tensor=mesh[2])),
    )
    step = trainer.trace_step(MICRO_BATCHES, MICRO_BATCH * mesh[0] * mesh[1]).lower()
    # Neither pass changes what is sent, and both hide who uses it.
    return step.compile({"xla_disable_hlo_passes": "cpu-all-reduce-combiner,fusion"}).as_text()


def _bytes(shapes: str) -> int:
    arrays = re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", shapes)
    return sum(int(bits) // 8 * math.prod(map(int, filter(None, sides.split(",")))) for bits, sides in arrays)


def _group_size(line: str) -> int:
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return listed[1].count(",") + 1
    if counted := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(counted[1])
    sizes, used = re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", line).groups()
    size_of = dict(re.findall(r"'(\w+)'=(\d+)", sizes))
    return math.prod(int(part or size_of[axis]) for axis, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", used))


def _sent_by(line: str, body: str) -> float:
    kinds = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
    if not (found := re.search(rf"(%\S+) = (.*?) ({kinds})(?:-start)?\(", line)):
        return 0
    name, size, kind = found[1], _bytes(found[2]), found[3]
    if kind == "collective-permute":
        return size
    # The CPU's compiler spells a reduce-scatter as an all-reduce of which only a slice is used.
    users = re.findall(rf"(%\S+) = .*{re.escape(name)}[,)]", body)
    is_scatter = all(re.search("dynamic.slice", user) for user in users)
    passes = {"reduce-scatter": _group_size(line), "all-reduce": 1 if is_scatter else 2}
    return passes.get(kind, 1) * others(_group_size(line)) * size


def sent(program: str) -> float:
    """Over all turns of the loops around each collective."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", program, re.MULTILINE | re.DOTALL))

    def walk(body: str) -> Iterator[float]:
        for line in body.splitlines():
            turns = int(found[1]) if (found := re.search(r'"known_trip_count":\{"n":"(\d+)"', line)) else 1
            yield _sent_by(line, body)
            yield from (turns * sum(walk(bodies[name])) for name in re.findall(r"(?:body|calls)=%([\w.-]+)", line))

    return sum(walk(bodies[re.search(r"^ENTRY %(\S+)", program, re.MULTILINE)[1]]))


if __name__ == "__main__":
    timing.parser(__doc__).parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_platforms", "cpu")
    print("| data × fsdp × tensor | `modern` with Muon | `gpt2` with AdamW |\n| --- | --- | --- |")
    for mesh in MESHES:
        cells = []
        for config, optimizer in ((model_of("modern"), "muon"), (model_of("gpt2"), "adamw")):
            found = sent(compiled_step(config, optimizer, mesh))
            copies = found / (4 * count_parameters(config).total)
            cells.append(f"{copies:.2f} ({found / on_paper(config, optimizer, mesh):.2f}×)")
        print(f"| {' × '.join(map(str, mesh))} | {' | '.join(cells)} |", flush=True)
