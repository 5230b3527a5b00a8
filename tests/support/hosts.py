"""Hosts on one machine: network namespaces, each joined by a veth pair to a bridge. They have no route to any other."""

import ctypes
import os
import shutil
import subprocess
import uuid

_CLONE_NEWNET = 0x40000000
INTERFACE = "eth0"


class Unavailable(Exception):
    pass


class Hosts:
    def __init__(self, count):
        self._switch = f"sharedemb-{uuid.uuid4().hex[:8]}"
        self.names = [f"{self._switch}-{host}" for host in range(count)]
        self.addresses = [f"10.77.0.{host + 1}" for host in range(count)]

    def __enter__(self):
        if not shutil.which("ip"):
            raise Unavailable("needs `ip`, of iproute2")
        try:
            self._connect()
        except subprocess.CalledProcessError as error:
            self.__exit__()
            raise Unavailable(f"cannot make network namespaces: {error.stderr.strip()}") from error
        return self

    def __exit__(self, *_):
        for name in (self._switch, *self.names):
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)

    def environment(self, rank, host, local):
        """For `Ranks`. All hosts have one name, so gloo must be told its interface, as it must under DDP."""
        network = {"TEST_HOST": self.names[host], "MASTER_ADDR": self.addresses[0], "GLOO_SOCKET_IFNAME": INTERFACE}
        return {**network, "LOCAL_RANK": local, "NODE_RANK": host}

    def cut(self, host):
        """Drop the host's packets in both directions. Its own interface stays up, so nobody gets an error."""
        _ip(f"-n {self._switch} link set port{host} nomaster")

    def mend(self, host):
        _ip(f"-n {self._switch} link set port{host} master switch")

    def _connect(self):
        _ip(f"netns add {self._switch}")
        _ip(f"-n {self._switch} link add switch up type bridge")
        for host, (name, address) in enumerate(zip(self.names, self.addresses)):
            _ip(f"netns add {name}")
            _ip(f"-n {self._switch} link add port{host} up master switch type veth peer name {INTERFACE} netns {name}")
            _ip(f"-n {name} address add {address}/24 dev {INTERFACE}")
            _ip(f"-n {name} link set {INTERFACE} up")
            _ip(f"-n {name} link set lo up")


def enter(name):
    """Move this thread, and those that it starts, to a host."""
    with open(f"/run/netns/{name}") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True, text=True)
