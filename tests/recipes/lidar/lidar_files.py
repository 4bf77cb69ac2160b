"""Writes lidar frames in KITTI's and Waymo's layouts from known boxes, and finds a box's points the plain way.

A box is x, y, z (the centre), length, width, height, heading, in the points' frame.
"""

import numpy as np

AXES = np.array([[0.0, -1, 0], [0, 0, -1], [1, 0, 0]])  # x ahead, y left, z up to x right, y down, z ahead
TO_CAMERA = np.column_stack([AXES, [0.125, -0.25, -0.5]])
RECTIFY = np.array([[np.cos(0.02), -np.sin(0.02), 0], [np.sin(0.02), np.cos(0.02), 0], [0, 0, 1]])
PROJECTION = np.array([[700.5, 0, 600, 45], [0, 700.5, 180, 0], [0, 0, 1, 0]])
DONT_CARE = "DontCare -1 -1 -10 500.00 170.00 590.00 190.00 -1 -1 -1 -1000 -1000 -1000 -10\n"


def random_frame(seed, boxes=3, columns=4, background=2000):
    """Points, of which 300 lie in and around each box, and the boxes."""
    rng = np.random.default_rng(seed)
    made = rng.uniform([5, -30, -1.5, 1, 0.5, 1, -4.7], [60, 30, 0, 6, 2.5, 2, 1.5], (boxes, 7))
    clouds = [box[:3] + rng.uniform(-0.6, 0.6, (300, 3)) * box[[3, 3, 5]] for box in made]
    xyz = rng.permutation(np.concatenate([rng.uniform([-80, -80, -4], [80, 80, 5], (background, 3)), *clouds]))
    return np.column_stack([xyz, rng.random((len(xyz), columns - 3))]).astype(np.float32), made


def plain_inside(points, box, margin):
    """The mask of the points in one box, by turning the whole scan into the box's axes."""
    dx, dy, dz = (points[:, axis] - box[axis] for axis in range(3))
    cos, sin = np.cos(box[6]), np.sin(box[6])
    along, across = dx * cos + dy * sin, dy * cos - dx * sin
    return (abs(along) < box[3] / 2 + margin) & (abs(across) < box[4] / 2 + margin) & (abs(dz) <= box[5] / 2)


def write_kitti(folder, frame, points, boxes=None, names=(), views=None):
    """`views` has each object's truncation, occlusion and height in pixels. Without `boxes` there is no label file."""
    matrices = {f"P{camera}": PROJECTION + camera for camera in range(4)}
    matrices.update(R0_rect=RECTIFY, Tr_velo_to_cam=TO_CAMERA, Tr_imu_to_velo=np.eye(3, 4))
    _write(folder, frame, points, matrices)
    if boxes is not None:
        lines = []
        for name, box, view in zip(names, boxes, views or [(0, 0, 50)] * len(boxes)):
            bottom = RECTIFY @ TO_CAMERA @ [box[0], box[1], box[2] - box[5] / 2, 1]
            lines.append(f"{name} {view[0]} {view[1]} -1.5 10.5 100 90.5 {100 + view[2]} {_pose(box, bottom)}\n")
        _put(folder / "label_2" / f"{frame}.txt", "".join(lines).encode())


def write_waymo(folder, frame, points, boxes=None, names=()):
    matrices = {f"P{camera}": PROJECTION + camera for camera in range(5)}
    matrices.update(R0_rect=np.eye(3), **{f"Tr_velo_to_cam_{camera}": TO_CAMERA + camera for camera in range(5)})
    _write(folder, frame, points, matrices)
    if boxes is not None:
        lines = [f"{name} 0 0 -10 0 0 0 0 {_pose(box, box[:3])} 2\n" for name, box in zip(names, boxes)]
        _put(folder / "label_all" / f"{frame}.txt", "".join(lines).encode())


def write_mmdetection(folder, frame, points, boxes, names):
    """Waymo with labels as KITTI has them: the middle of a box's bottom, in the front camera's frame."""
    write_waymo(folder, frame, points)
    bottoms = [TO_CAMERA @ [box[0], box[1], box[2] - box[5] / 2, 1] for box in boxes]
    lines = [f"{name} 0 0 -10 0 0 0 0 {_pose(box, bottom)} 0\n" for name, box, bottom in zip(names, boxes, bottoms)]
    _put(folder / "label_all" / f"{frame}.txt", "".join(lines).encode())


def _pose(box, location):
    return " ".join(f"{value:.9f}" for value in (box[5], box[4], box[3], *location, -box[6] - np.pi / 2))


def _write(folder, frame, points, matrices):
    _put(folder / "velodyne" / f"{frame}.bin", np.asarray(points, "<f4").tobytes())
    lines = [f"{name}: {' '.join(f'{value:.12e}' for value in matrix.flat)}\n" for name, matrix in matrices.items()]
    _put(folder / "calib" / f"{frame}.txt", "".join([*lines, "\n"]).encode())


def _put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
