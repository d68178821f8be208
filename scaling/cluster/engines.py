"""Each engine's job files and command line."""

import abc
import base64
import functools
import getpass
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence

import jinja2

from scaling.cluster import code
from scaling.cluster.jobs import Launch
from scaling.cluster.profile import Profile
from scaling.errors import InputError
from scaling.io import storage
from scaling.io.shipped import shipped
from scaling.study.folder import StudyFolder


class Engine(abc.ABC):
    template: str

    def __init__(self, profile: Profile, folder: StudyFolder) -> None:
        self.profile, self.folder = profile, folder

    @functools.cached_property
    def snapshot(self) -> code.Snapshot:
        return code.Snapshot()

    def call(self, *command: str, text: str = "") -> str:
        if not shutil.which(command[0]):
            raise InputError(f"`{command[0]}` is not on the PATH, and a {self.profile.engine} profile needs it")
        done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
        if done.returncode:
            raise InputError(f"`{shlex.join(command[:3])}` was refused: {(done.stderr + done.stdout).strip()[-1000:]}")
        return done.stdout

    def _render(self, launch: Launch, **values: object) -> str:
        """Every value goes through `shell` or `yaml`, or is a number or a checked word."""
        templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(shipped("launch") / "templates"),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        templates.filters |= {"shell": shlex.quote, "yaml": lambda value: json.dumps(value, ensure_ascii=False)}
        return templates.get_template(self.template).render(
            plugins=self.snapshot.plugins,
            launch=launch,
            profile=self.profile,
            out=self.folder.path,
            preparing=launch.study is not None,
            **values,
        )

    @abc.abstractmethod
    def files(self, launch: Launch) -> list[str]:
        """The job files, made without touching a disk or a network."""

    @abc.abstractmethod
    def submit(self, launch: Launch) -> None: ...

    @abc.abstractmethod
    def live(self) -> dict[str, str]:
        """The engine's handle of each job that is queued or running, by the job's name."""

    @abc.abstractmethod
    def cancel(self, handles: Sequence[str]) -> None: ...

    @abc.abstractmethod
    def log(self, job: str) -> str:
        """Where a job's output is: a path or a command."""


class Slurm(Engine):
    template = "slurm.sh.j2"

    def files(self, launch: Launch) -> list[str]:
        if not storage.is_local(self.folder.path):
            raise InputError("Slurm jobs need an output folder on the cluster's shared disk")
        return [self._render(launch, python=sys.executable, code=self.folder.file("jobs", "code", launch.code))]

    def submit(self, launch: Launch) -> None:
        self.snapshot.copy_to(self.folder.file("jobs", "code", launch.code))
        self.call("sbatch", text=self.files(launch)[0])

    def live(self) -> dict[str, str]:
        listing = self.call("squeue", "--noheader", "--array", f"--user={getpass.getuser()}", "--format=%i %K %j")
        return {
            f"{name}-{index}": handle for handle, index, name in (line.split(" ", 2) for line in listing.splitlines())
        }

    def cancel(self, handles: Sequence[str]) -> None:
        self.call("scancel", *handles)

    def log(self, job: str) -> str:
        return self.folder.file("jobs", f"{job}.log")


class SkyPilot(Engine):
    template = "skypilot.yaml.j2"

    def _workdir(self, launch: Launch) -> str:
        return storage.join(storage.cache_folder(), "code", launch.code)

    def files(self, launch: Launch) -> list[str]:
        own = self.profile.skypilot.packages if self.profile.skypilot else ()
        values = {
            "workdir": self._workdir(launch),
            "python": f"{sys.version_info.major}.{sys.version_info.minor}",
            "requirements": [*code.requirements("cpu" if launch.study else self.profile.platform), *own],
        }
        return [self._render(launch, index=index, **values) for index in range(len(launch.jobs))]

    def submit(self, launch: Launch) -> None:
        self.snapshot.copy_to(self._workdir(launch))
        for text in self.files(launch):
            with tempfile.NamedTemporaryFile("w", suffix=".yaml", encoding="utf-8") as file:
                print(text, file=file, flush=True)
                self.call("sky", "jobs", "launch", "--yes", "--detach-run", file.name)

    def live(self) -> dict[str, str]:
        try:
            listing = self.call("sky", "jobs", "queue", "--all", "--skip-finished", "--output", "json")
        except InputError as error:
            if "No in-progress managed jobs" in str(error):  # its controller has not started, or has stopped itself
                return {}
            raise
        # Notices, such as the start of its server, may stand before the list.
        jobs = json.loads(listing[listing.rfind("\n[") + 1 :])
        return {job["job_name"]: str(job["job_id"]) for job in jobs}

    def cancel(self, handles: Sequence[str]) -> None:
        self.call("sky", "jobs", "cancel", "--yes", *handles)

    def log(self, job: str) -> str:
        return f"sky jobs logs --name {job}"


class JobSet(Engine):
    template = "jobset.yaml.j2"

    @property
    def _namespace(self) -> str:
        assert self.profile.jobset
        return f"--namespace={self.profile.jobset.namespace}"

    def files(self, launch: Launch) -> list[str]:
        return [self._render(launch, archive=base64.b64encode(self.snapshot.archive()).decode())]

    def submit(self, launch: Launch) -> None:
        # Not `apply`, which copies each object into an annotation that is too small for the code.
        self.call("kubectl", "create", self._namespace, "--filename=-", text=self.files(launch)[0])

    def live(self) -> dict[str, str]:
        listing = self.call("kubectl", "get", "jobsets", self._namespace, "--selector=app=scaling", "--output=json")
        names = [
            job["metadata"]["name"]
            for job in json.loads(listing)["items"]
            if not job.get("status", {}).get("terminalState")
        ]
        return {name: name for name in names}

    def cancel(self, handles: Sequence[str]) -> None:
        self.call("kubectl", "delete", "jobsets", self._namespace, *handles)

    def log(self, job: str) -> str:
        return f"kubectl logs {self._namespace} --tail=-1 --selector=jobset.sigs.k8s.io/jobset-name={job}"


def engine_for(profile: Profile, folder: StudyFolder) -> Engine:
    return {"slurm": Slurm, "skypilot": SkyPilot, "jobset": JobSet}[profile.engine](profile, folder)  # type: ignore[abstract]
