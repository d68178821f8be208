"""Times every stage beside its peer. Each is also a module of its own, with more options.

python -m benchmarks --data FOLDER --peer PYTHON [STAGE]...

PYTHON has torch, transformers, accelerate, lm-eval and chinchilla. On an accelerator, see benchmarks.gpu.
"""

import subprocess
import sys

from benchmarks import timing

STAGES = ("step", "run", "quickstart", "data", "loss", "commands", "inference", "finetune", "fit", "recipe", "traffic")

if __name__ == "__main__":
    parser = timing.parser(__doc__)
    parser.add_argument("stages", nargs="*", default=STAGES, help=", ".join(STAGES))
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"no stage is named {min(unknown)}")
    shared = [f"--{name}={value}" for name in ("peer", "data", "rounds") if (value := getattr(options, name))]
    failed = []
    for stage in options.stages:  # a process each, since JAX keeps the memory that it takes
        print(f"\n## {stage}", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{stage}", *shared], cwd=timing.ROOT).returncode:
            failed.append(stage)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
