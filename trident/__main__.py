"""The process entry point of `trident`, `python -m trident` and tune/sweep.py."""

import os
import sys


def main(arguments: list[str] | None = None) -> int:
    """Run the command line in `arguments` (default: `sys.argv`), and return its exit code."""
    # Libraries start helper processes with `python -c`, such as multiprocessing's resource tracker.
    # Without this variable, they would execute a json.py in the working directory.
    os.environ["PYTHONSAFEPATH"] = "1"
    from trident.cli import main as cli

    return cli.main(arguments)


if __name__ == "__main__":
    if not sys.flags.safe_path:
        del sys.path[0]  # `python -m` puts the working directory first
    # Child processes inherit sys.path, and must find the package even if it is not installed.
    sys.path.append(os.path.dirname(os.path.dirname(__file__)))  # noqa: PTH120
    sys.exit(main())
