"""A map root: `<version>.json`, which gives each city's version, and `<city>/<its version>/map.gpkg`."""

from __future__ import annotations

import json
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from crc32c import crc32c

import featcache as fc
from featcache.job.describe.checksums import hashed
from featcache.recipes.nuplan.maps.geopackage import GeoPackage

if TYPE_CHECKING:
    from featcache.recipes.nuplan.maps.city import City


def find_index(folder: str, version: str) -> Path:
    if "://" in str(folder):
        raise fc.UsageError("map_root must be a local folder, and not a URL. Copy the maps to each node.")
    index = Path(folder).expanduser() / f"{version}.json"
    if not index.is_file():
        raise fc.UsageError(f"map_root should be the folder of nuPlan's maps, but there is no {index}.")
    return index.absolute()


def _file_digest(path: Path) -> str:
    """Unlike `file_text`, it reads a large file whole and ignores its time, so that a copy of a map is no change."""
    with path.open("rb") as file:
        return hashed(ascii(list(map(crc32c, iter(partial(file.read, 1 << 20), b"")))))


class MapRoot:
    """The maps as they are when a build begins. One that cannot be read harms only the logs of its city."""

    def __init__(self, folder: str, version: str) -> None:
        self._index = find_index(folder, version)
        try:
            versions = {name: str(city["version"]) for name, city in json.loads(self._index.read_bytes()).items()}
        except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
            raise fc.UsageError(
                f"{self._index} should give each city's version as JSON, but cannot be read ({error!r}). Copy it again."
            ) from None
        self._paths = {name: self._index.parent / name / versions[name] / "map.gpkg" for name in sorted(versions)}
        self._process = os.getpid()
        self._stamps = self._stamped()
        self._cities: dict[str, City] = {}
        self.faults: dict[str, str] = {}
        self.digests: dict[str, str | None] = dict.fromkeys(self._paths)
        for name, path in self._paths.items():
            try:
                self.digests[name] = GeoPackage(path).digest()
            except fc.Error as error:
                self.faults[name] = str(error)

    def file_digests(self) -> dict[str, str | None]:
        """Of every byte of each sound map, since a user's builder may read any layer."""
        return {name: self.digests[name] and _file_digest(path) for name, path in self._paths.items()}

    def is_outdated(self) -> bool:
        """Whether a map has been touched since this process read it. Never in a worker, which checks digests."""
        return os.getpid() == self._process and self._stamped() != self._stamps

    def _stamped(self) -> list[tuple[Path, int, int]]:
        paths = [path for path in (self._index, *self._paths.values()) if os.path.exists(path)]
        return [(path, path.stat().st_size, path.stat().st_ctime_ns) for path in paths]

    def city(self, name: str) -> City:
        """Prepared when this process first asks for it."""
        name = str(name).removesuffix(".gpkg")
        if name not in self._cities and name not in self.faults:
            try:
                self._cities[name] = self._prepare(name)
            except fc.Error as error:  # or every sample would read the map again
                self.faults[name] = str(error)
        if name in self.faults:
            raise fc.Error(self.faults[name])
        return self._cities[name]

    def _prepare(self, name: str) -> City:
        from featcache.recipes.nuplan.maps.city import City

        if name not in self._paths:
            raise fc.Error(f"The log's map is {name}, which {self._index} lacks. Check map_root and map_version.")
        package = GeoPackage(self._paths[name])
        if package.digest() != self.digests[name]:
            raise fc.Error(f"{package.path} has changed since this build began. Start the build again.")
        return City(package)
