"""Equivalent to `trident sweep`."""

import sys

from trident.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["sweep", *sys.argv[1:]]))
