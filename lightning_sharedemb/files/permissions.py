"""Give a new file the permissions of the one that it will replace, without ever letting anyone else in."""

import errno
import os
import stat
from contextlib import suppress

PRIVATE = 0o600
"""The mode to create such a file with. Whoever opens it in its first instant can read all that follows."""
_POSIX_ACL = "system.posix_acl_access"
_ACLS = (_POSIX_ACL, "system.nfs4_acl")
_ABSENT = (errno.ENODATA, errno.ENOTSUP) if hasattr(os, "getxattr") else ()


def copy_permissions(source: str, descriptor: int) -> None:
    """Copy the owner, the group, and the ACL or the mode. Where that is not allowed, the file stays more private."""
    if not hasattr(os, "fchown"):
        return
    with suppress(OSError):
        status, acls = os.stat(source), _acls(source)
        with suppress(OSError):
            os.fchown(descriptor, -1, status.st_gid)
        has_same_group = os.fstat(descriptor).st_gid == status.st_gid
        if not acls:
            if _POSIX_ACL in _acls(descriptor):  # from the folder's default, and the mode would bring it into force
                os.removexattr(descriptor, _POSIX_ACL)
            mode = stat.S_IMODE(status.st_mode)
            os.fchmod(descriptor, mode if has_same_group else _for_any_group(mode))
        elif has_same_group:
            for name, acl in acls.items():
                os.setxattr(descriptor, name, acl)  # which sets the mode too
        os.fchown(descriptor, status.st_uid, -1)


def _acls(file: str | int) -> dict[str, bytes]:
    found = {}
    for name in _ACLS if hasattr(os, "getxattr") else ():
        try:
            found[name] = os.getxattr(file, name)
        except OSError as error:
            if error.errno not in _ABSENT:
                raise
    return found


def _for_any_group(mode: int) -> int:
    """The group and the others each get only what both had."""
    common = mode >> 3 & mode & stat.S_IRWXO
    return mode & stat.S_IRWXU | common << 3 | common
