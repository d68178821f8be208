"""The `scaling` command's entry, which imports nothing before it can answer Ctrl-C."""

import os
import sys


def main() -> None:
    if not os.environ.get("SCALING_TRACEBACK"):
        # After a failed save, which is reported, each of its other writes would print that nobody waits for it.
        sys.unraisablehook = lambda _: None
    try:
        from scaling import cli

        cli.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
