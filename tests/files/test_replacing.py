"""What a save leaves of the previous file, of its permissions, and of saves that were killed."""

import errno
import io
import os
import signal
import stat
import struct
import sys
import time
import uuid
from contextlib import suppress

import fsspec
import pytest
from fsspec import AbstractFileSystem

from lightning_sharedemb.files import paths, temporary, upload
from lightning_sharedemb.files import replacing as replacing_file
from lightning_sharedemb.files.replacing import replacing

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs ACLs, fork and O_TMPFILE")
root_only = pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="needs to change its user")
ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"


def save(path, content=b"new"):
    with replacing(path) as file:
        file.write(content)


def in_a_child(function):
    if not (child := os.fork()):
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(params=["unnamed", "named"])
def path(request, tmp_path, monkeypatch):
    monkeypatch.setattr(replacing_file, "is_shared_by_hosts", lambda path: request.param == "named")
    save(tmp_path / "a", b"old")
    return tmp_path / "a"


@pytest.mark.usefixtures("temporary_kind")
@pytest.mark.parametrize("name", ["a.ckpt", "epoch=1 [best]*.ckpt", "a::b", "x" * 255])
def test_a_file_of_any_name_is_created_with_its_folders_and_then_replaced(tmp_path, name):
    path = tmp_path / "new" / "folder" / name
    umask = os.umask(0o027)
    try:
        for content in (b"one", b"two"):
            with replacing(path) as file:
                file.write(content)
            assert path.read_bytes() == content
    finally:
        os.umask(umask)
    assert os.listdir(path.parent) == [name]
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.usefixtures("temporary_kind")
@pytest.mark.parametrize("remote", [False, True])
def test_an_error_leaves_the_previous_file(tmp_path, remote):
    folder = f"memory://{uuid.uuid4()}" if remote else str(tmp_path)
    with replacing(f"{folder}/a") as file:
        file.write(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(f"{folder}/a") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    filesystem, name = fsspec.core.url_to_fs(folder)
    assert [filesystem.cat_file(entry) for entry in filesystem.find(name)] == [b"old"]


def test_a_folder_is_not_replaced(tmp_path):
    with pytest.raises(IsADirectoryError, match="name of a file"), replacing(tmp_path):
        pytest.fail("refused too late")


@pytest.mark.usefixtures("temporary_kind")
def test_a_link_stays_and_a_file_keeps_its_permissions(tmp_path):
    real, link = tmp_path / "elsewhere" / "real", tmp_path / "link"
    link.symlink_to("elsewhere/real")
    save(link, b"old")
    real.chmod(0o600)
    with replacing(link) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == 0o600
        file.write(b"new")
    assert link.is_symlink() and real.read_bytes() == b"new" and stat.S_IMODE(real.stat().st_mode) == 0o600


def let_one_user_read(path, name):
    """As `setfacl -m u:12345:r` on a file of mode 600."""
    entries = [(0x01, 6, -1), (0x02, 4, 12345), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    try:
        os.setxattr(path, name, struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries))
    except OSError:
        pytest.skip("this file system has no ACLs")


def permissions(path):
    status, acl = os.stat(path), None
    with suppress(OSError):
        acl = os.getxattr(path, ACL)
    return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode), acl


def test_a_file_keeps_its_acl(path):
    let_one_user_read(path, ACL)
    before = permissions(path)
    save(path)
    assert permissions(path) == before and path.read_bytes() == b"new"


def test_a_folders_default_acl_goes_to_a_new_file_only(path):
    path.chmod(0o640)
    before = permissions(path)
    let_one_user_read(path.parent, DEFAULT_ACL)
    save(path)
    save(path.with_name("new"))
    path.with_name("opened").write_bytes(b"")
    assert permissions(path) == before
    assert permissions(path.with_name("new")) == permissions(path.with_name("opened"))


def test_a_file_whose_acl_cannot_be_copied_becomes_private(path, monkeypatch):
    def refuse(*args):
        raise OSError(errno.EPERM, "refused")

    let_one_user_read(path, ACL)
    monkeypatch.setattr(os, "setxattr", refuse)
    save(path)
    assert permissions(path)[2:] == (0o600, None)


def test_the_new_file_is_private_from_its_first_instant(path, monkeypatch):
    modes = []
    monkeypatch.setattr(replacing_file, "copy_permissions", lambda source, file: modes.append(permissions(file)[2]))
    save(path)
    assert modes == [0o600]


@root_only
def test_a_file_keeps_its_owner_and_group(path):
    os.chown(path, 12345, 23456)
    path.chmod(0o640)
    save(path)
    assert permissions(path) == (12345, 23456, 0o640, None)


@pytest.mark.parametrize(("mode", "expected"), [(0o640, 0o600), (0o664, 0o644), (0o604, 0o600), ("acl", 0o600)])
@root_only
def test_the_rights_of_a_group_never_pass_to_another(path, monkeypatch, mode, expected):
    def refuse(*args):
        raise OSError(errno.EPERM, "not a member of that group")

    os.chown(path, -1, 23456)
    let_one_user_read(path, ACL) if mode == "acl" else path.chmod(mode)
    monkeypatch.setattr(os, "fchown", refuse)
    save(path)
    assert permissions(path)[1:] == (os.getegid(), expected, None)


@pytest.mark.parametrize("url", ["simplecache::file://{}/a", "filecache::file://{}/a", "dir://a::file://{}"])
def test_a_file_behind_a_cache_or_a_prefix_keeps_its_mode_and_is_read_afresh(tmp_path, url):
    url = url.format(tmp_path)
    (tmp_path / "a").touch(0o600)
    for content in (b"one", b"two"):
        save(url, content)
        with paths.reading(url) as file:
            assert file.read() == content
    assert permissions(tmp_path / "a")[2] == 0o600


def killed_save(path):
    def save_and_die():
        with replacing(path):
            die()

    assert in_a_child(save_and_die) == -signal.SIGKILL


def test_a_save_clears_away_killed_ones_and_spares_one_in_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(replacing_file, "is_shared_by_hosts", lambda path: True)
    (tmp_path / ".mine.tmp").touch()
    with replacing(tmp_path / "a") as in_progress:
        in_progress.write(b"last")
        for name in ("a", "step=7"):
            killed_save(tmp_path / name)
            assert len(os.listdir(tmp_path)) == 3
        assert in_a_child(lambda: save(tmp_path / "a")) == 0
    assert sorted(os.listdir(tmp_path)) == [".mine.tmp", "a"] and (tmp_path / "a").read_bytes() == b"last"


def test_the_hidden_file_of_another_host_stays_for_a_day(tmp_path, monkeypatch):
    monkeypatch.setattr(replacing_file, "is_shared_by_hosts", lambda path: True)
    killed_save(tmp_path / "a")
    (left,) = tmp_path.iterdir()
    monkeypatch.setattr(temporary, "_host", lambda: "0" * 8)
    for hours, stays in ((23, True), (25, False)):
        os.utime(left, (time.time() - 3600 * hours,) * 2)
        save(tmp_path / "a")
        assert left.exists() == stays


class Link(io.FileIO):
    def write(self, data):
        super().write(data[:1])
        Remote.happen("write")
        return 1 + super().write(data[1:])


class Remote(AbstractFileSystem):
    """As HDFS through Arrow: a write goes straight to its file, and there are no transactions."""

    protocol, root_marker, cachable = "remote", "/", False
    happen = staticmethod(lambda event: None)

    def _open(self, path, mode="rb", autocommit=True, **options):
        assert autocommit
        return Link(path, mode)

    def ls(self, path, detail=True, **options):
        return fsspec.filesystem("file").ls(path, detail)

    def info(self, path, **options):
        return {key: value for key, value in fsspec.filesystem("file").info(path).items() if key != "created"}

    def _rm(self, path):
        os.unlink(path)


class Renaming(Remote):
    def mv(self, source, target):
        Remote.happen("move")
        os.replace(source, target)


class NeverOverwriting(Renaming):
    def mv(self, source, target):
        if os.path.exists(target):
            raise FileExistsError(target)
        super().mv(source, target)


class SilentlyNeverOverwriting(Renaming):
    def mv(self, source, target):
        if not os.path.exists(target):
            super().mv(source, target)


class Copying(Remote):
    def cp_file(self, source, target):
        self.pipe_file(target, self.cat_file(source))


def connect(kind, folder):
    fsspec.register_implementation("remote", kind, clobber=True)
    folder.mkdir()
    save(f"remote://{folder}/a", b"old")
    return f"remote://{folder}/a"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def fail_at(monkeypatch, event, number, how=None):
    events = []

    def happen(now):
        events.append(now)
        if now == event and events.count(event) == number:
            raise how() if how else OSError(errno.ECONNRESET, "the link drops")

    monkeypatch.setattr(Remote, "happen", happen)


@pytest.mark.parametrize("kind", [Renaming, NeverOverwriting, SilentlyNeverOverwriting, Copying, Remote])
def test_an_upload_that_is_cut_off_or_killed_leaves_the_previous_file(tmp_path, monkeypatch, kind):
    url = connect(kind, folder := tmp_path / "run [1]")
    fail_at(monkeypatch, "write", 1)
    with pytest.raises(ConnectionResetError):
        save(url)
    assert contents(folder) == {"a": b"old"}
    fail_at(monkeypatch, "write", 1, die)
    assert in_a_child(lambda: save(url)) == -signal.SIGKILL
    assert sorted(contents(folder).values()) == [b"n", b"old"]
    fail_at(monkeypatch, "nothing", 1)
    save(url)
    assert contents(folder) == {"a": b"new"}


@pytest.mark.parametrize(("kind", "number"), [(Renaming, 1), (NeverOverwriting, 1), (NeverOverwriting, 2)])
def test_a_move_that_fails_leaves_the_previous_file(tmp_path, monkeypatch, kind, number):
    url = connect(kind, folder := tmp_path / "run")
    fail_at(monkeypatch, "move", number)
    with pytest.raises(ConnectionResetError):
        save(url)
    assert contents(folder) == {"a": b"old"}


@pytest.mark.parametrize("kind", [Copying, Remote])
def test_where_nothing_can_be_renamed_one_whole_file_stays(tmp_path, monkeypatch, kind):
    url = connect(kind, folder := tmp_path / "run")
    fail_at(monkeypatch, "write", 2)
    with pytest.raises(ConnectionResetError) as caught:
        save(url)
    (whole,) = (name for name, content in contents(folder).items() if content == b"new")
    assert f"move {folder / whole} there" in caught.value.__notes__[0]


@pytest.mark.parametrize("gibibytes", [488, 489, 5000])
def test_s3_gets_one_upload_of_at_most_10_000_parts(tmp_path, gibibytes):
    calls = []

    class Bucket(AbstractFileSystem):
        protocol, async_impl = ("s3", "s3a"), True

        def put_file(self, source, target, chunksize=50 << 20):
            calls.append((target, os.path.getsize(source) / chunksize <= 10_000))

    with open(tmp_path / "sparse", "w+b") as file:
        file.truncate(gibibytes << 30)
        upload.upload(file, Bucket(), "bucket/a")
    assert calls == [("bucket/a", True)]
