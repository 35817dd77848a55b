"""The folder that a plan's launch files go into."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from sweep.deploy import benchmark, compose, kubernetes, shell
from sweep.deploy.service import NOT_RUN, service_of
from sweep.grids.columns import Columns
from sweep.inputs.errors import InputError, listing, place
from sweep.inputs.outputs import check_writable, replacing

TARGETS = {"shell": shell, "compose": compose, "kubernetes": kubernetes}


@dataclass(frozen=True)
class LaunchFolder:
    """No file in it is ever replaced by a different one."""

    path: Path
    target: str

    def refuse_foreign(self) -> None:
        """Before a search: files that no plan wrote are sure to differ from this one's."""
        self._refuse(
            lambda path: NOT_RUN.encode() in path.read_bytes() or path.name == benchmark.REQUESTS
        )

    def files(
        self, columns: Columns, variables: Mapping[str, float], traced: bool
    ) -> dict[str, str]:
        """Those of a list of one point, by name, once it is sure that they can be written."""
        service = service_of(columns, variables)
        with place("target"):
            files: dict[str, str] = TARGETS[self.target].files(service)
        files |= benchmark.files(service, columns, variables, traced)
        # One that is there and differs may have been edited, or be another deployment's.
        self._refuse(lambda path: path.read_bytes() == files.get(path.name, "").encode())
        return files

    def write(self, files: dict[str, str]) -> list[Path]:
        """Scripts are made executable."""
        for name, text in files.items():
            with replacing(self.path / name) as scratch:
                scratch.write_bytes(text.encode())
                if name.endswith(".sh"):
                    scratch.chmod(scratch.stat().st_mode | 0o100)
        return [self.path / name for name in files]

    def _refuse(self, may_stay: Callable[[Path], bool]) -> None:
        names = (*TARGETS[self.target].NAMES, benchmark.SCRIPT, benchmark.REQUESTS)
        paths = [self.path / name for name in names]
        with place("launch"):
            check_writable(paths[0])
            if others := [
                p.name for p in paths if p.exists() and not (p.is_file() and may_stay(p))
            ]:
                raise InputError(
                    f"{self.path} already has another {listing(others)}. Remove those, or name "
                    "another folder."
                )
