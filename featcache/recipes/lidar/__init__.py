"""What the `kitti` and `waymo` recipes share: their job, their text files and their work on points."""
