"""Other datasets get converted to Argoverse 2's format, and not always to its times, units and frames."""

from __future__ import annotations

import numpy as np

from featcache.recipes.av2.scenario import NOW, Av2Scenario

MOVING_SPEED = 3  # metres a second
TELLING_STEPS = 20
FARTHEST_MAP = 200  # metres from all tracks. A scenario's map is cut out around them.


def oddity_of(scenario: Av2Scenario) -> str | None:
    """How it differs from Argoverse 2's own scenarios, in words that follow its path in a sentence."""
    if scenario.last_observed != NOW:
        return f"is observed up to timestep {scenario.last_observed}, but Argoverse 2's history ends at {NOW}"
    return _odd_motion(scenario) or _odd_map(scenario)


def _odd_motion(scenario: Av2Scenario) -> str | None:
    """Only the recording vehicle is judged, since the other tracks are as noisy as their detector."""
    if "AV" not in scenario.track_ids:
        return None
    track = scenario.track_ids.index("AV")
    states, valid = scenario.states[track], scenario.valid[track]
    steps, speeds = np.diff(states[:, :2], axis=0), np.hypot(*states[1:, 3:].T)
    moving = valid[1:] & valid[:-1] & (speeds > MOVING_SPEED) & steps.any(axis=1)
    if moving.sum() < TELLING_STEPS:
        return None
    steps, speeds, headings = steps[moving], speeds[moving], states[1:, 2][moving]
    seconds = np.median(np.hypot(*steps.T) / speeds)
    if not 0.06 < seconds < 0.17:
        return f"has steps of {seconds:.2g} s and not 0.1 s, to judge by the positions and speeds of the track AV"
    sideways = np.median(np.abs(np.sin(np.arctan2(steps[:, 1], steps[:, 0]) - headings)))
    if sideways > 0.5 or np.abs(headings).max() > 4 * np.pi:
        return "has headings that are not radians from the x axis, to judge by where the track AV goes"
    return None


def _odd_map(scenario: Av2Scenario) -> str | None:
    lanes = scenario.road.boundaries[..., :2].reshape(-1, 2)
    if not len(lanes):
        return None
    tracks = scenario.states[..., :2][scenario.valid]
    gap = max(*(lanes.min(axis=0) - tracks.max(axis=0)), *(tracks.min(axis=0) - lanes.max(axis=0)))
    if gap > FARTHEST_MAP:
        return f"has a map of another place or frame, whose lanes are over {gap:,.0f} m from all its tracks"
    return None
