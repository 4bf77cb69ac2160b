"""Signal processing for the `audio` recipe: Kaldi's log-mel filterbank, and resampling."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

import featcache as fc

Floats = NDArray[np.float32]

PRE_EMPHASIS = 0.97
CROSSINGS = 6  # of zero, on each side of the resampling filter
ROLLOFF = 0.99  # that filter's cutoff, as a share of the lower Nyquist frequency
BLOCK = 64  # frames at a time: they stay in the processor's cache, and the allocator reuses their memory


class Filterbank:
    """Log-mel energies as Kaldi and lhotse compute them, without dither and without snipping the edges."""

    def __init__(self, rate: int, filters: int, length: float, shift: float, low: float, high: float) -> None:
        """`length` and `shift` are in seconds; `low` and `high` in Hz, a `high` of 0 or less counting from Nyquist."""
        self.length, self.shift = math.floor(length * rate), math.floor(shift * rate)
        top = high if high > 0 else rate / 2 + high
        if not low < top <= rate / 2:
            raise fc.Error(
                f"Filters from {low:g} to {top:g} Hz do not fit sound sampled at {rate} Hz. "
                "Change low_freq or high_freq, or set sampling_rate."
            )
        if self.shift < 1 or self.length < 3:
            raise fc.Error(
                f"At {rate} Hz, frame_length and frame_shift hold too few samples. Raise them; both are in seconds."
            )
        self.size = 1 << (self.length - 1).bit_length()
        self.buffer = np.zeros((BLOCK, self.size))  # a float32 transform would blur the quietest bins
        self.window = (np.hanning(self.length) ** 0.85).astype(np.float32)  # Povey's
        edges, width = np.linspace(_mel(low), _mel(top), filters + 2, retstep=True)
        bins = _mel(np.fft.rfftfreq(self.size, 1 / rate))
        self.weights = np.maximum(0, 1 - np.abs(bins[:, None] - edges[1:-1]) / width).astype(np.float32)

    def __call__(self, sound: Floats) -> Floats:
        """(frames, filters) natural logarithms, from (samples,) in [-1, 1]."""
        count = (len(sound) + self.shift // 2) // self.shift
        result = np.empty((count, self.weights.shape[1]), np.float32)
        if not count:
            return result
        for first in range(0, count, BLOCK):
            rows = min(BLOCK, count - first)
            start = first * self.shift - (self.length - self.shift) // 2
            piece = _mirrored(sound, start, start + (rows - 1) * self.shift + self.length)
            # Kaldi takes each frame's mean off, then emphasises the frame. Both steps are linear, and the window
            # is zero at the frame's first sample, so emphasising before the frames overlap gives the same.
            emphasised = piece.copy()
            emphasised[1:] -= np.float32(PRE_EMPHASIS) * piece[:-1]
            offsets = np.einsum("ij->i", self._frames(piece))[:, None] * np.float32((1 - PRE_EMPHASIS) / self.length)
            frames = self._frames(emphasised) - offsets
            frames *= self.window
            self.buffer[:rows, : self.length] = frames
            squares = np.fft.rfft(self.buffer[:rows]).view(np.float64).astype(np.float32)  # real, imaginary, real...
            squares *= squares
            np.matmul(squares[:, ::2] + squares[:, 1::2], self.weights, out=result[first : first + rows])
        np.maximum(result, np.finfo(np.float32).eps, out=result)
        np.log(result, out=result)
        return result

    def _frames(self, piece: Floats) -> Floats:
        rows = (len(piece) - self.length) // self.shift + 1
        return np.ndarray((rows, self.length), np.float32, piece, 0, (4 * self.shift, 4))


def _mirrored(sound: Floats, start: int, stop: int) -> Floats:
    """`sound[start:stop]`, contiguous, and mirrored at both ends where the range goes beyond them."""
    piece = np.ascontiguousarray(sound[max(start, 0) : stop], np.float32)
    if len(piece) == stop - start:
        return piece
    places = np.arange(start, stop) % (2 * len(sound))
    return np.asarray(sound[np.minimum(places, 2 * len(sound) - 1 - places)], np.float32)


def _mel(hertz: float | NDArray[np.floating]) -> NDArray[np.floating]:
    mels: NDArray[np.floating] = 1127 * np.log1p(hertz / 700)
    return mels


def resample(sound: Floats, old: int, new: int) -> Floats:
    """(channels, samples) at the rate `old` to the rate `new`, with the windowed sinc of torchaudio and lhotse."""
    if old == new:
        return sound
    common = math.gcd(old, new)
    old, new = old // common, new // common
    filters, reach = _sinc_filters(old, new)
    padded = np.pad(sound, ((0, 0), (reach, reach + old)))
    # Every `old` samples in give `new` samples out, each through a filter of its own.
    windows = sliding_window_view(padded, len(filters), axis=1)[:, ::old]
    blocks = [windows[:, first : first + 4096].copy() @ filters for first in range(0, windows.shape[1], 4096)]
    return np.concatenate(blocks, axis=1).reshape(len(sound), -1)[:, : -(-sound.shape[1] * new // old)]


@lru_cache(maxsize=16)
def _sinc_filters(old: int, new: int) -> tuple[Floats, int]:
    if old * new > 50_000_000:
        raise fc.Error(f"Resampling by {new}/{old} needs too many filters. Use rates with a larger common divisor.")
    cutoff = ROLLOFF * min(old, new)
    reach = math.ceil(CROSSINGS * old / cutoff)
    phase = cutoff * (np.arange(-reach, reach + old)[:, None] / old - np.arange(new) / new)
    hann = np.where(np.abs(phase) < CROSSINGS, np.cos(np.pi * phase / (2 * CROSSINGS)) ** 2, 0)
    return (np.sinc(phase) * hann * cutoff / old).astype(np.float32), reach
