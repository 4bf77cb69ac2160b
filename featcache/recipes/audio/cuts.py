"""Sound files, and lhotse's cuts and recordings, as samples of sound. lhotse itself is not needed."""

from __future__ import annotations

import io
import math
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

import featcache as fc
from featcache.inputs.reading import is_url, open_bytes
from featcache.recipes.audio.sound import Floats, resample

if TYPE_CHECKING:
    from soundfile import SoundFile

Cut = dict[str, Any]

TOLERANCE = 0.5  # seconds by which lhotse lets the sound differ from the length that a manifest declares


def to_samples(seconds: float, rate: float) -> int:
    """lhotse's rounding: to the nearest sample, and a half goes up."""
    return math.floor(round(seconds * rate, 8) + 0.5)


@contextmanager
def open_sound(name: str, data: bytes | None = None) -> Iterator[SoundFile]:
    """The `soundfile.SoundFile` at a path or URL, or in `data`."""
    import soundfile

    try:
        with (
            open_bytes(name) if data is None else io.BytesIO(data) as file,
            # Given a path, libsndfile reads without calling back into Python.
            soundfile.SoundFile(name if data is None and not is_url(name) else file) as sound,
        ):
            # libsndfile takes a cut-off WAV for a shorter one, and only its log tells. A WAV that was written
            # to a pipe declares some size near 2 or 4 GB, which means nothing.
            sizes = re.search(r"^ *(?:data|SSND) : (\d+) \(should be (\d+)\)", sound.extra_info, re.MULTILINE)
            if sizes and int(sizes[2]) + 1 < int(sizes[1]) < 0x7F000000:
                raise fc.Error(f"{name} is cut off: it has {sizes[2]} of {sizes[1]} bytes of sound. Copy it again.")
            yield sound
    except soundfile.LibsndfileError as error:
        raise fc.Error(f"{name} is cut off, damaged or no sound file: {error.error_string}") from None


def file_cut(path: str, data: bytes | None = None) -> Cut:
    """The cut that covers a whole sound file."""
    with open_sound(path, data) as sound:
        source = {"type": "file", "channels": list(range(sound.channels)), "source": path}
        if sound.frames > 1 << 60:
            raise fc.Error(
                f"{path} does not say how long it is: it is cut off, or was written to a pipe. Encode it again."
            )
        duration, rate = sound.frames / sound.samplerate, sound.samplerate
    return as_cut({"id": path, "sources": [source], "sampling_rate": rate, "duration": duration})


def as_cut(entry: dict[str, Any]) -> Cut:
    """A manifest's cut as it is, or its recording as the cut that covers it."""
    if "sources" in entry:
        channels = [channel for source in entry["sources"] for channel in source["channels"]]
        return {"start": 0, "duration": entry["duration"], "channel": channels, "recording": entry}
    if "recording" in entry or "tracks" in entry or entry.get("type") == "PaddingCut":
        return entry
    if "recording_id" in entry and "type" not in entry:
        raise fc.Error(
            "this is a supervision, which has no sound. Join it to its recording, and give the cuts: "
            "lhotse cut simple -r recordings.jsonl.gz -s supervisions.jsonl.gz cuts.jsonl.gz"
        )
    raise fc.Error("it has neither `recording` nor `sources`, so there is no sound to read.")


def _tracks(mix: Cut) -> list[dict[str, Any]]:
    return [track for track in mix["tracks"] if not track.get("mute")] or mix["tracks"]


def duration_of(cut: Cut) -> float:
    if "tracks" in cut:
        return float(round(max(track.get("offset", 0) + duration_of(track["cut"]) for track in _tracks(cut)), 8))
    return float(cut["duration"])


def rate_of(cut: Cut) -> int:
    return rate_of(_tracks(cut)[0]["cut"]) if "tracks" in cut else int(cut.get("recording", cut)["sampling_rate"])


def supervisions_of(cut: Cut) -> list[dict[str, Any]]:
    """A cut's supervisions, their `start` counted from the cut's."""
    if "tracks" not in cut:
        return list(cut.get("supervisions") or [])
    return [
        {**supervision, "start": supervision["start"] + track.get("offset", 0)}
        for track in _tracks(cut)
        for supervision in supervisions_of(track["cut"])
    ]


@dataclass
class CutSounds:
    """Reads the sound of cuts. A relative source must be in exactly one of `folders`."""

    folders: list[str]
    run_commands: bool
    data: bytes | None = None  # of the only source, where that is in memory

    def load(self, cut: Cut) -> Floats:
        """(channels, samples) in [-1, 1], at the cut's own rate."""
        rate = rate_of(cut)
        count = to_samples(duration_of(cut), rate)
        if "tracks" in cut:
            sound = self._mix(cut, rate)
        elif "recording" in cut:
            sound = self._record(cut, rate)
        elif "start" in cut:
            raise fc.Error("a track has no `recording`, so there is no sound to read.")
        else:
            return np.zeros((1, count), np.float32)  # padding
        missing = count - sound.shape[1]
        if abs(missing) > math.ceil(TOLERANCE * rate) or (missing > 0 and not sound.size):
            raise fc.Error(
                f"there are {sound.shape[1] / rate:.3f} s of sound where {count / rate:.3f} s are declared. "
                "The sound file is cut off, or is not the one that the manifest describes."
            )
        return np.pad(sound, ((0, 0), (0, missing)), "reflect") if missing > 0 else sound[:, :count]

    def _record(self, cut: Cut, rate: int) -> Floats:
        recording = cut["recording"]
        start, duration = float(cut["start"]), float(cut["duration"])
        if start < 0 or duration < 0:
            raise fc.Error(f"its start ({start:g} s) or duration ({duration:g} s) is negative.")
        to_end = math.isclose(duration, float(recording["duration"]), abs_tol=1e-3)
        # A cut's times count after the recording's transforms, so these are undone to find its place in the file.
        steps: list[tuple[int, int, float]] = []  # resample from, resample to, then multiply by
        file_rate = rate
        for transform in reversed(recording.get("transforms") or []):
            name, arguments = transform["name"], transform["kwargs"]
            if name == "Volume":
                steps.insert(0, (1, 1, arguments["factor"]))
            elif name == "Speed":
                factor = arguments["factor"]
                start, duration = (_stretch(to_samples(time, rate), factor) / rate for time in (start, duration))
                steps.insert(0, (round(rate * factor), rate, 1))
            elif name == "Resample":
                file_rate = int(arguments["source_sampling_rate"])
                start, duration = (to_samples(time, file_rate) / file_rate for time in (start, duration))
                steps.insert(0, (file_rate, int(arguments["target_sampling_rate"]), 1))
            else:
                raise _unknown_transform(name)

        wanted = cut["channel"] if isinstance(cut["channel"], list) else [cut["channel"]]
        rows: list[Floats] = []
        for source in recording["sources"]:
            if any(channel in wanted for channel in source["channels"]):
                found = self._read(source, start, None if to_end else duration, file_rate)
                rows += [row for row, channel in zip(found, source["channels"]) if channel in wanted]
        if not rows or len(rows) != len(wanted):
            raise fc.Error(f"its recording's sound does not have the channels {wanted}. Correct the manifest.")
        longest = max(map(len, rows))
        if longest - min(map(len, rows)) > TOLERANCE * file_rate:
            raise fc.Error("the files of its channels differ in length. One of them may be cut off.")
        sound = rows[0][None] if len(rows) == 1 else np.stack([np.pad(row, (0, longest - len(row))) for row in rows])
        for old, new, gain in steps:
            sound = resample(sound, old, new) * np.float32(gain)
        return sound

    def _mix(self, cut: Cut, rate: int) -> Floats:
        if cut.get("transforms"):
            raise _unknown_transform(cut["transforms"][0]["name"])
        tracks = _tracks(cut)
        sounds = [self.load(track["cut"]) for track in tracks]
        if any(track.get("snr") is not None for track in tracks):
            # Ratios are taken against the marked track, or else the first that is neither padding nor scaled.
            marked = [track for track in cut["tracks"] if track.get("is_snr_reference")]
            plain = [track for track in cut["tracks"] if track.get("snr") is None and track["type"] != "PaddingCut"]
            reference = _energy(self.load((marked or plain)[0]["cut"]))
            for track, sound in zip(tracks, sounds):
                if track.get("snr") is not None and reference and (energy := _energy(sound)):
                    sound *= np.float32(math.sqrt(reference / energy / 10 ** (track["snr"] / 10)))
        starts = [to_samples(track.get("offset", 0), rate) for track in tracks]
        length = max(start + sound.shape[1] for start, sound in zip(starts, sounds))
        mixed = np.zeros((max(map(len, sounds)), length), np.float32)
        for start, sound in zip(starts, sounds):
            mixed[:, start : start + sound.shape[1]] += sound
        return mixed

    def _read(self, source: dict[str, Any], start: float, duration: float | None, rate: int) -> Floats:
        kind, name, data = source["type"], source["source"], self.data
        if kind == "command":
            data = self._run(name)
        elif kind in ("file", "url"):
            name = self._locate(name) if data is None else name
        else:
            raise fc.Error(f"its source is of the type {kind!r}. Only files, URLs and commands can be read.")
        with open_sound(name, data) as sound:
            if sound.samplerate != rate:
                raise fc.Error(f"{name} is sampled at {sound.samplerate} Hz, but the manifest says {rate} Hz.")
            first = min(to_samples(start, rate), sound.frames)
            count = sound.frames - first
            count = count if duration is None else min(count, to_samples(duration, rate))
            if first and count:
                sound.seek(first)
            samples: Floats = sound.read(count, "float32", always_2d=True).T
            # Only lossless formats count their samples exactly.
            if samples.shape[1] < count and sound.format == "FLAC":
                raise fc.Error(f"{name} is cut off after {(first + samples.shape[1]) / rate:.3f} s. Copy it again.")
            if sound.subtype in ("FLOAT", "DOUBLE") and not np.isfinite(samples).all():
                raise fc.Error(f"{name} has samples that are not finite. Make the file again.")
            return samples

    def _run(self, command: str) -> bytes:
        if not self.run_commands:
            raise fc.Error(f"its source is the command `{command}`. If you trust it, add --set run_commands=true.")
        done = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip()[-500:]
            raise fc.Error(f"`{command}` exited with status {done.returncode}: {said}")
        return done.stdout

    def _locate(self, name: str) -> str:
        places = places_of(name, self.folders)
        if places == [os.path.expanduser(name)]:
            return places[0]
        found = [place for place in places if os.path.exists(place)]
        if len({os.path.realpath(place) for place in found}) > 1:
            raise fc.Error(f"its source could be {' or '.join(found)}. Say which with --set audio_root=FOLDER.")
        found += filter(is_url, places)
        if not found:
            raise fc.Error(
                f"its source is not at {' or '.join(dict.fromkeys(places))}. "
                "Say where relative sources start with --set audio_root=FOLDER."
            )
        return found[0]


def places_of(source: str, folders: list[str]) -> list[str]:
    """The paths that a source may stand for."""
    name = os.path.expanduser(source)
    return [name] if is_url(name) or os.path.isabs(name) else [f"{folder.rstrip('/')}/{name}" for folder in folders]


def _stretch(samples: int, factor: float) -> int:
    exact = round(samples * factor, 8)
    return math.ceil(exact - 0.5) if factor > 1 else math.floor(exact + 0.5)  # lhotse's rule for a half


def _energy(sound: Floats) -> float:
    return float(np.mean(sound**2)) if sound.size else 0.0


def _unknown_transform(name: str) -> fc.Error:
    return fc.Error(
        f"it has the transform {name}, which this recipe does not apply. "
        "Render the sound first with lhotse's CutSet.save_audios(), and give the manifest that it returns."
    )
