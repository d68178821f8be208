"""The `scaling` command's entry, which imports nothing before it can answer Ctrl-C."""

import sys


def main() -> None:
    try:
        from scaling import cli

        cli.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
