"""Hosts on one network, as network namespaces joined by a bridge in this process's own."""

import itertools
import socket
import subprocess
from contextlib import ExitStack

import psutil

HERE = "192.0.2.1"
"""This process's address on that network."""


def _run(*command, text=None):
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert not done.returncode, f"{command}: {done.stderr}"
    return done.stdout


class Network(ExitStack):
    def __init__(self):
        super().__init__()
        own = [name for _, name in socket.if_nameindex()] == ["lo"]
        assert own, "this test needs a network namespace of its own; run it through make"
        steps = f"link add hub type bridge\naddress add {HERE}/24 dev hub\nlink set hub up"
        _run("ip", "-batch", "-", text=steps)
        self.callback(_run, "ip", "link", "delete", "hub")
        self._numbers = itertools.count(2)

    def add_host(self):
        """With an address that no host has had."""
        hold = ["unshare", "--net", "sh", "-c", "echo; exec cat"]  # It ends with its input.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = self.enter_context(subprocess.Popen(hold, **pipes))
        holder.stdout.readline()
        host = Host(holder.pid, next(self._numbers))
        self.callback(_run, "ip", "link", "delete", host.link)
        return host


class Host:
    def __init__(self, pid, number):
        self.address, self.link = f"192.0.2.{number}", f"host{number}"
        self.namespace = f"/proc/{pid}/ns/net"
        self.enter = ["nsenter", f"--target={pid}", "--net", "--preserve-credentials"]
        """The words that run a command on it."""
        outside = f"link add {self.link} up master hub type veth peer eth0 netns {pid}"
        _run("ip", *outside.split())
        inside = f"address add {self.address}/24 dev eth0\nlink set eth0 up\nlink set lo up"
        self.run("ip", "-batch", "-", text=inside)

    def run(self, *command, text=None):
        return _run(*self.enter, *command, text=text)

    def sent(self):
        """The bytes that have left it."""
        return psutil.net_io_counters(pernic=True)[self.link].bytes_recv
