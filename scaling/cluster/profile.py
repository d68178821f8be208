"""A profile: what one job gets, and the engine that provides it."""

import contextlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic

from scaling.config import Execution, RunSpec
from scaling.devices.chips import CHIPS
from scaling.errors import InputError
from scaling.io.settings import AnyCase, Count, Fraction, OneOrMany, Positive, Settings, read_yaml, validate, with_value
from scaling.io.shipped import find_file
from scaling.spec.counts import flops_per_token
from scaling.spec.placement import Machine, Placement, choose_placement

Word = Annotated[str, pydantic.Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.,:/@+=-]*$")]


class SkyPilotOptions(Settings):
    accelerators: Word  # of one node; a TPU slice is one node
    nodes: Count = 1
    infra: Word | None = None  # as in gcp/us-central1; pin it beside the bucket
    runtime_version: Word | None = None
    spot: bool = True
    disk_size: Count = 100  # GB
    packages: Annotated[tuple[Word, ...], OneOrMany] = ()  # that a plug-in imports, as in einops==0.8.2


class JobSetOptions(Settings):
    image: Word  # built from launch/Dockerfile
    accelerator: Word
    topology: Word  # of one slice
    slices: Count = 1
    chips_per_host: Count = 4
    namespace: Word = "default"
    service_account: Word | None = None
    queue: Word | None = None  # Kueue's
    spot: bool = True


class SlurmOptions(Settings):
    nodes: Count = 1
    time: Word = "24:00:00"
    partition: Word | None = None
    account: Word | None = None
    qos: Word | None = None
    constraint: Word | None = None
    cpus_per_task: Count = 8
    memory: Word = "0"  # of a node, as in 64G; 0 is all
    warning_seconds: Count = 180  # before the time limit, to save in


class Profile(Settings):
    chip: Annotated[Literal[(*CHIPS, "cpu")], AnyCase]  # type: ignore[valid-type]
    chips: Annotated[Count, pydantic.Field(le=100_000)]  # of one job
    max_jobs: Annotated[Count, pydantic.Field(le=1000)] = 4  # at once
    job_hours: Positive = 2.0  # shorter runs share a job until it lasts about this long
    mfu: Annotated[Fraction, pydantic.Field(gt=0)] = 0.4  # assumed, for the estimate of time
    retries: Count = 3  # after an error; restarts after a preemption do not count
    skypilot: SkyPilotOptions | None = None
    jobset: JobSetOptions | None = None
    slurm: SlurmOptions | None = None

    @pydantic.model_validator(mode="after")
    def _check_engine(self) -> Self:
        if sum(section is not None for section in (self.skypilot, self.jobset, self.slurm)) != 1:
            raise ValueError("a profile needs exactly one of the sections `skypilot`, `jobset` and `slurm`")
        group = self.jobset.slices * self.jobset.chips_per_host if self.jobset else (self.slurm or self.skypilot).nodes  # type: ignore[union-attr]
        if self.chips % group:
            raise ValueError(f"{self.chips} chips cannot be divided evenly among the hosts")
        if self.skypilot and self.platform == "tpu" and not self.skypilot.runtime_version:
            raise ValueError("skypilot.runtime_version is needed for a TPU: SkyPilot's default is wrong for some TPUs")
        return self

    @property
    def engine(self) -> str:
        return "skypilot" if self.skypilot else "jobset" if self.jobset else "slurm"

    @property
    def platform(self) -> str:
        if self.chip == "cpu":
            return "cpu"
        return "tpu" if CHIPS[self.chip].device_kinds[0].startswith("TPU") else "gpu"

    @property
    def devices(self) -> int:
        return self.chips * (CHIPS[self.chip].devices if self.chip in CHIPS else 1)

    def _placement(self, spec: RunSpec, execution: Execution, times: int) -> Placement:
        machine = Machine("cpu", self.devices * times)
        if chip := CHIPS.get(self.chip):
            itemsize = 4 if spec.precision == "float32" else 2
            # The job files leave a share of a GPU's memory to NCCL and the driver.
            memory = chip.memory / chip.devices * (0.92 if self.platform == "gpu" else 1)
            machine = Machine(self.platform, self.devices * times, memory, itemsize)
        return choose_placement(spec.model, spec.optimizer.name, spec.batch, execution, machine)

    def placement(self, spec: RunSpec, execution: Execution) -> Placement:
        try:
            return self._placement(spec, execution, 1)
        except InputError as error:
            problem = f"run {spec.id} does not fit {self.chips} × {self.chip}: {error}."
        for times in (2**power for power in range(1, 11)):
            with contextlib.suppress(InputError):
                self._placement(spec, execution, times)
                problem += f" It would fit {self.chips * times} of these chips."
                break
        raise InputError(problem)

    def hours(self, spec: RunSpec, placement: Placement) -> float:
        """At the assumed MFU. Chips that the batch is too small to fill are paid for all the same."""
        peak = CHIPS[self.chip].flops if self.chip in CHIPS else 5e10
        return (
            flops_per_token(spec.model)
            * spec.tokens
            * placement.rows
            / spec.batch
            / (self.chips * peak * self.mfu)
            / 3600
        )

    def describe(self, spec: RunSpec, execution: Execution) -> dict[str, Any]:
        placement = self.placement(spec, execution)
        return {
            "mesh": placement.mesh.sizes,
            "micro_batch": placement.micro_batch,
            "remat": placement.remat,
            "idle_share": 1 - spec.batch / placement.rows,
            "state_bytes": placement.state_bytes * self.devices // self.chips,
            "working_bytes_estimate": placement.working_bytes * self.devices // self.chips,
            "chip_hours": self.hours(spec, placement) * self.chips,
        }


def load_profile(name: str, settings: Mapping[str, Any] | None = None) -> Profile:
    document = read_yaml(find_file(name, "launch"))
    for key, value in (settings or {}).items():
        document = with_value(document, key.lower(), value)
    return validate(Profile, document, name)
