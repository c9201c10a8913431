"""The mounts that this process sees, as /proc lists them."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

_NETWORK_FILESYSTEMS = {
    *("9p", "afs", "beegfs", "ceph", "cifs", "gfs2", "gpfs", "lustre", "nfs", "nfs4", "ocfs2", "panfs", "pvfs2"),
    *("smb3", "vboxsf", "virtiofs", "wekafs"),
    *("fuse.ceph-fuse", "fuse.gcsfuse", "fuse.glusterfs", "fuse.juicefs", "fuse.rclone", "fuse.s3fs", "fuse.sshfs"),
}


class Mount(NamedTuple):
    """The directory `root` of a filesystem, attached at `point`."""

    id: int
    root: str
    point: str
    type: str
    options: list[str]


def read_mounts(process: str = "/proc/self") -> Iterator[Mount]:
    with open(f"{process}/mountinfo", "rb") as file:
        for line in file:
            of_mount, _, of_filesystem = os.fsdecode(line).rstrip("\n").partition(" - ")
            number, _parent, _device, root, point, *_ = of_mount.split(" ")
            kind, _source, options = of_filesystem.split(" ", 2)
            yield Mount(int(number), _unescape(root), _unescape(point), kind, options.split(","))


def network_filesystem(path: str) -> str | None:
    """The type of the filesystem that holds `path`, if it is one that other machines may share."""
    kind = filesystem_type(path)
    return kind if kind in _NETWORK_FILESYSTEMS else None


def filesystem_type(path: str) -> str | None:
    """Such as `ext4` or `fuse.sshfs`. None where the mount is not listed, as that of a chroot may not be."""
    descriptor = os.open(path, os.O_PATH)
    try:
        with open(f"/proc/self/fdinfo/{descriptor}", "rb") as file:
            ids = [int(line.split()[1]) for line in file if line.startswith(b"mnt_id:")]
    finally:
        os.close(descriptor)
    return next((mount.type for mount in read_mounts() if mount.id in ids), None)


def _unescape(path: str) -> str:
    """The kernel writes white space and backslashes in octal."""
    if "\\" not in path:
        return path
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)
