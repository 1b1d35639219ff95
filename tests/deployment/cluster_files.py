"""Load the cluster YAML files with their placeholders filled in."""

from pathlib import Path

import yaml

REPOSITORY = Path(__file__).parents[2]


def load_cluster_file(name, values):
    """Parse the file `name`, replacing each key of `values` on the lines marked EDIT."""
    lines = (REPOSITORY / name).read_text().splitlines()
    for placeholder, value in values.items():
        (index,) = (i for i, line in enumerate(lines) if placeholder in line and "# EDIT" in line)
        lines[index] = lines[index].replace(placeholder, value)
    return yaml.safe_load("\n".join(lines))
