"""Log-mel filterbanks of sound files and lhotse manifests."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, Optional

import numpy as np

import featcache as fc
from featcache.inputs.rows.formats.archives import ArchiveRow
from featcache.recipes.audio import cuts, manifests
from featcache.recipes.audio.sound import Filterbank, resample
from featcache.recipes.audio.sources import SourceFinder, source_folders
from featcache.recipes.common.archives import ARCHIVES, Packed, samples_in, text_in
from featcache.recipes.common.dataset_files import find
from featcache.recipes.common.extras import require
from featcache.recipes.common.parts import Part, Parts

SOUNDS = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".sph")
PART = 256  # cuts to an input: about an hour of speech


class Clip(NamedTuple):
    where: str  # for messages
    cut: cuts.Cut
    folder: str  # the one that holds its manifest
    data: Optional[bytes] = None  # of its sound file, where that lies in an archive


@dataclass
class Audio(fc.Job):
    """Log-mel filterbanks, equal to lhotse's Fbank: one sample per sound file, cut or recording.

    Inputs are WAV or FLAC files, folders or archives of them, or lhotse manifests such as `cuts.jsonl.gz`.
    `fbank` is (frames, num_filters) in natural logarithms, and the tag `duration` is in seconds.
    """

    num_filters: int = field(default=80, metadata={"help": "Mel filters."})
    frame_length: float = field(default=0.025, metadata={"help": "Seconds in a frame."})
    frame_shift: float = field(default=0.01, metadata={"help": "Seconds from one frame to the next."})
    low_freq: float = field(default=20.0, metadata={"help": "Hz at which the first filter starts."})
    high_freq: float = field(
        default=-400.0, metadata={"help": "Hz at which the last filter ends; 0 or less counts down from Nyquist."}
    )
    sampling_rate: Optional[int] = field(
        default=None, metadata={"help": "Resample to this many Hz; by default each clip keeps its own rate."}
    )
    channels: Literal["first", "mean", "all"] = field(
        default="first", metadata={"help": "Use the first channel (as lhotse does), the mean, or all."}
    )
    audio_root: Optional[str] = field(
        default=None,
        compare=False,
        metadata={"help": "Where a manifest's relative sources start; by default beside it, or the working directory."},
    )
    run_commands: bool = field(
        default=False, compare=False, metadata={"help": "Run the shell commands that a manifest names as sources."}
    )

    version = 1
    fetch = False  # a part needs little of its manifest, and sources are found beside the original
    _reads_archives = True

    def __post_init__(self) -> None:
        require("audio", "soundfile")
        if not 0 < self.frame_shift <= self.frame_length <= 1:
            raise fc.UsageError("frame_shift and frame_length are in seconds: 0 < frame_shift <= frame_length <= 1.")
        if self.num_filters < 1 or self.low_freq < 0 or (self.sampling_rate is not None and self.sampling_rate < 1000):
            raise fc.UsageError("num_filters must be 1 or more, low_freq 0 Hz or more, sampling_rate 1000 Hz or more.")
        if self.channels not in ("first", "mean", "all"):
            raise fc.UsageError(f"channels is {self.channels!r}. Give first, mean or all.")

    def expand(self, path: str) -> Iterator[Part]:
        for file in find(path, SOUNDS, manifests.SUFFIXES, ARCHIVES):
            yield from Parts(manifests.entries, PART).inputs(file) if manifests.is_manifest(file) else [file]

    def _file_finder(self) -> SourceFinder:
        return SourceFinder(self.audio_root, PART)

    def setup(self) -> None:
        self.parts = Parts(manifests.entries, PART)
        self.filterbanks: dict[int, Filterbank] = {}

    def samples(self, item: Any) -> fc.Sample | Iterable[fc.Sample]:
        if isinstance(item, ArchiveRow):
            return samples_in(item, [SOUNDS], partial(self._packed_sample, item))
        if isinstance(item, dict):  # a manifest given as @list, or on standard input
            return self._entry_sample(item, "The listed entry", os.getcwd())
        if not isinstance(item, (str, tuple)):
            raise fc.Error(f"{item!r} is no sound file, manifest or cut. Leave it out of --inputs.")
        path = item if isinstance(item, str) else item[0]
        if manifests.is_manifest(path):
            return (self._entry_sample(entry, where, os.path.dirname(path)) for where, entry in self.parts.read(item))
        return self._sample(None, Clip(path, cuts.file_cut(path), ""))

    def _packed_sample(self, row: ArchiveRow, member: Packed) -> fc.Sample:
        cut = cuts.file_cut(str(member), member.data)
        if "txt" in row:
            text = text_in(row["txt"], f"{row.names['txt']} in {row.archive}")
            cut["supervisions"] = [{"start": 0, "duration": cut["duration"], "text": text}]
        sample = self._sample(None, Clip(str(member), cut, "", member.data))
        return fc.Sample(None, sample.data, {**(sample.tags or {}), "member": member.name})

    def _entry_sample(self, text: manifests.Unparsed, where: str, folder: str) -> fc.Sample:
        key = None
        try:
            entry = manifests.parse(text, where)
            key = str(entry["id"])
            where += f" ({key})"
            with _blame(where):
                return self._sample(key, Clip(where, cuts.as_cut(entry), folder))
        except fc.Error as error:  # `compute` raises it. Raised here, it would fail the rest of the part too.
            return fc.Sample(key, error)

    def _sample(self, key: str | None, clip: Clip) -> fc.Sample:
        tags: dict[str, float | str] = {
            "duration": cuts.duration_of(clip.cut),
            "sampling_rate": self.sampling_rate or cuts.rate_of(clip.cut),
        }
        for name in ("speaker", "language"):
            values = {supervision.get(name) for supervision in cuts.supervisions_of(clip.cut)} - {None}
            if len(values) == 1:
                tags[name] = str(values.pop())
        return fc.Sample(key, clip, tags)

    def compute(self, clip: Clip | fc.Error) -> dict[str, Any]:
        """`fbank` is (frames, num_filters) float32. A supervision's `start` is in seconds from the cut's."""
        if isinstance(clip, fc.Error):
            raise clip
        folders = source_folders(self.audio_root, clip.folder)
        with _blame(clip.where):
            sound = cuts.CutSounds(folders, self.run_commands, clip.data).load(clip.cut)
            rate = cuts.rate_of(clip.cut)
            supervisions = cuts.supervisions_of(clip.cut)
            times = {name: np.array([s[name] for s in supervisions], np.float64) for name in ("start", "duration")}
            words = {name: [_text(s.get(name)) for s in supervisions] for name in ("text", "speaker")}
        if self.channels != "all":
            sound = sound[:1] if self.channels == "first" else sound.mean(axis=0, keepdims=True)
        filterbank = self._filterbank(self.sampling_rate or rate)
        fbank = [filterbank(channel) for channel in resample(sound, rate, self.sampling_rate or rate)]
        if not len(fbank[0]):
            raise fc.Error(f"{clip.where} has {sound.shape[1]} samples of sound, too few for one frame.")
        return {
            "fbank": np.stack(fbank) if self.channels == "all" else fbank[0],
            "text": " ".join(filter(None, words["text"])),
            "supervisions": {**times, **words},
        }

    def _filterbank(self, rate: int) -> Filterbank:
        if rate not in self.filterbanks:
            self.filterbanks[rate] = Filterbank(
                rate, self.num_filters, self.frame_length, self.frame_shift, self.low_freq, self.high_freq
            )
        return self.filterbanks[rate]


def _text(value: object) -> str:
    return "" if value is None else str(value)


@contextmanager
def _blame(where: str) -> Iterator[None]:
    """Put a cut's place in front of whatever is wrong with it."""
    try:
        yield
    except (fc.Error, OSError) as error:
        raise fc.Error(str(error) if str(error).startswith(where) else f"{where}: {error}") from None
    except KeyError as error:
        raise fc.Error(f"{where} lacks the field {error}.") from None
    except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError) as error:
        raise fc.Error(f"{where} has a field that is not as lhotse writes it: {error}") from None
