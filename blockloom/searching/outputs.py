"""The output folder. A file of checksums tells the study's own files from those that the user added or edited."""

import hashlib
import json
from functools import partial
from pathlib import Path

from filelock import FileLock

from blockloom.common.errors import CheckpointError, InputError
from blockloom.common.files import (
    csv_text,
    is_replaceable,
    json_with_keys,
    remove_file,
    require_replaceable,
    write_file,
)
from blockloom.common.progress import Progress
from blockloom.specs.writing import spec_yaml

from .report import report_html
from .results import spec_file
from .summary import Result

_CHECKSUMS, _CHECKSUMS_VERSION = ".blockloom-outputs.json", 1
_TABLE, _REPORT = "trials.csv", "report.html"

Checksums = dict[str, list[str]]
"""For each file's name in the folder, the checksums of what the study has written there."""


class Folder:
    def __init__(self, path: Path, progress: Progress) -> None:
        self.path, self.progress = path, progress
        self._reported: set[str] = set()  # the user has been told that these files are kept
        for folder in (path, path / "pareto"):
            if folder.exists() and not folder.is_dir():
                raise InputError(f"{folder}: is a file, where the study needs a folder")
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(path / f"{_CHECKSUMS}.lock")  # workers may share the folder
            with self._lock:
                is_ours = partial(self._is_listed, self._read_checksums())
                users = [name for name in (_TABLE, _REPORT) if not is_replaceable(path / name, is_ours)]
        except OSError as error:
            raise InputError(f"{error.filename or path}: {error.strerror}") from None
        if users:
            raise InputError(f"{path / users[0]}: not as a study wrote it, so it is kept; move or rename it first")

    def write(self, result: Result) -> None:
        """Write the finalists, the table and the report, and delete the specs of former finalists."""
        texts = {spec_file(trial): spec_yaml(trial.spec) for trial in result.pareto}
        texts |= {_TABLE: csv_text([result.row(trial) for trial in result.trials]), _REPORT: report_html(result)}
        with self._lock:
            checksums = self._read_checksums()
            is_ours = partial(self._is_listed, checksums)
            files = {name: text.encode(errors="replace") for name, text in texts.items()}
            files = {name: content for name, content in files.items() if self._may_write(name, checksums)}
            present = [*(f"pareto/{path.name}" for path in self.path.glob("pareto/*.yaml")), _TABLE, _REPORT]
            own = {name: _checksum((self.path / name).read_bytes()) for name in present if is_ours(self.path / name)}

            # The checksums go first, old and new, so that after a kill none of our files looks like the user's.
            listed = {name: [checksum] for name, checksum in own.items()}
            for name, content in files.items():
                listed.setdefault(name, []).append(_checksum(content))
            text = json.dumps({"format_version": _CHECKSUMS_VERSION, "files": listed})
            write_file(self.path / _CHECKSUMS, text, json_with_keys("format_version", "files"))
            for name, content in files.items():
                if own.get(name) != _checksum(content):
                    write_file(self.path / name, content, is_ours)
            for name in own.keys() - texts.keys():
                remove_file(self.path / name, is_ours)

    def _may_write(self, name: str, checksums: Checksums) -> bool:
        """A file that is edited or made read-only during a search is kept, and the search goes on."""
        try:
            require_replaceable(self.path / name, partial(self._is_listed, checksums))
        except CheckpointError as error:
            if name not in self._reported:
                self._reported.add(name)
                self.progress(str(error))
            return False
        return True

    def _read_checksums(self) -> Checksums:
        try:
            stored = json.loads((self.path / _CHECKSUMS).read_bytes())
            return dict(stored["files"]) if stored["format_version"] == _CHECKSUMS_VERSION else {}
        except (OSError, ValueError, LookupError, TypeError):
            return {}

    def _is_listed(self, checksums: Checksums, path: Path) -> bool:
        known = checksums.get(path.relative_to(self.path).as_posix())
        return known is not None and path.is_file() and _checksum(path.read_bytes()) in known


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
