"""Where updates are stored: `SWEEP/updates/001`, `002` and so on, and the link `latest`."""

import errno
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trident.errors import InputError
from trident.inference.update_file import has_update
from trident.records import has_sweep
from trident.sweep.directory import MODEL_DIRECTORY

UPDATES_DIRECTORY_NAME, LATEST_LINK_NAME = "updates", "latest"


@dataclass(frozen=True)
class UpdateDirectories:
    earlier: Path  # the sweep or the update whose model is to be retrained
    series: Path  # the directory of numbered updates
    output: Path | None = None  # --out, instead of the next number in `series`

    @classmethod
    def from_arguments(cls, path: Path, output: Path | None = None) -> Self:
        """`path` is a sweep, which stands for its latest update, or an update, or a `model/`."""
        is_model = path.name == MODEL_DIRECTORY and not (has_sweep(path) or has_update(path))
        earlier = path.parent if is_model else path
        if not (has_sweep(earlier) or has_update(earlier)):
            raise InputError(
                f"{path} is neither a sweep nor an update: it has no sweep.json or update.json."
            )
        if output and output.exists() and not (output.is_dir() and not any(output.iterdir())):
            raise InputError(f"--out={output} is not an empty directory. Pass another --out.")
        is_in_series = (
            has_update(earlier) and earlier.absolute().parent.name == UPDATES_DIRECTORY_NAME
        )
        series = earlier.absolute().parent if is_in_series else earlier / UPDATES_DIRECTORY_NAME
        if has_sweep(earlier) and not is_model:
            earlier = _find_latest_update(series) or earlier
        return cls(earlier.resolve() if earlier.is_symlink() else earlier, series, output)

    @property
    def parent(self) -> Path:
        """The directory that will contain the new update."""
        return self.output.resolve().parent if self.output else self.series

    def commit_update(self, staging_directory: Path) -> Path:
        """Rename a complete update, which is inside `parent`, and return its directory."""
        if self.output:
            staging_directory.rename(self.output.resolve())
            return self.output
        number = max(map(_get_number, _list_numbered(self.series)), default=0) + 1
        directory = staging_directory.rename(self.series / f"{number:03}")
        self.link_latest()
        return directory

    def link_latest(self) -> None:
        """Point the link at the latest update. A failure must not fail a finished update."""
        link, latest = self.series / LATEST_LINK_NAME, _find_latest_update(self.series)
        if self.output or not latest:
            return
        try:
            if link.exists() and not link.is_symlink():
                raise FileExistsError(errno.EEXIST, "it is not a symbolic link")
            temporary_link = self.series / f".{uuid.uuid4().hex[:8]}.partial"
            temporary_link.symlink_to(latest.name)
            temporary_link.replace(link)
        except OSError as error:
            print(f"note: {link} does not point at {latest}: {error.strerror}.", file=sys.stderr)


def _find_latest_update(series: Path) -> Path | None:
    return max(filter(has_update, _list_numbered(series)), key=_get_number, default=None)


def _list_numbered(series: Path) -> list[Path]:
    return [path for path in series.glob("*") if path.name.isdecimal()]


def _get_number(directory: Path) -> int:
    return int(directory.name)
