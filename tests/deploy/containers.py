"""Runs a container's very command and environment, on the stand-in for its image.

Each has its own network, host name and process ids, the image's user, a read-only root and its
volumes. Its limits are written where its cgroup's would be, but nothing enforces them.
"""

import os
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.cluster import Process
from tests.deploy import image
from tests.hosts import Network

_NAMES_BYTES = 4096


class Runtime(Network):
    def __init__(self, folder):
        super().__init__()
        self.folder, self._running = folder, []
        self._names = self.enter_context((folder / "hosts").open("w"))
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")

    def volume(self, name):
        (path := self.folder / "volumes" / name).mkdir(parents=True, exist_ok=True)
        return path

    def start(self, service, spec, host=None):
        """Until it has stopped, the service's name stands for it too."""
        host = host or self.add_host()
        self._running.append((host, service))
        self._publish()
        return self.enter_context(Container(self, spec, host))

    def forget(self, host):
        self._running = [each for each in self._running if each[0] is not host]
        self._publish()

    def _publish(self):
        """In place and in one write, so that no lookup finds the file empty."""
        lines = [f"{host.address} {name}" for host, s in self._running for name in (s, host.link)]
        text = "\n".join(["127.0.0.1 localhost", *lines, ""]).ljust(_NAMES_BYTES, "\n")
        os.pwrite(self._names.fileno(), text.encode(), 0)

    def words(self, spec, host):
        """What runs a command in such a container."""
        user = image.settings(spec.target)[1]
        words = [*host.enter, *image.sandbox(spec.target), "--unshare-user", "--uid", user]
        words += ["--unshare-pid", "--as-pid-1", "--proc", "/proc", "--chdir", "/"]
        words += ["--unshare-uts", "--hostname", host.link, "--unshare-ipc", "--clearenv"]
        for name in ("hosts", "resolv.conf"):
            real = Path("/etc", name).resolve()
            words += ["--ro-bind", self.folder / name, real]
        for path, (volume, read_only) in spec.mounts.items():
            words += ["--ro-bind" if read_only else "--bind", self.volume(volume), path]
        limits = self._limits(spec)
        for mount in psutil.disk_partitions(all=True):
            if mount.fstype.startswith("cgroup") and mount.mountpoint.startswith("/sys/"):
                words += ["--ro-bind", limits, mount.mountpoint]
        for name, value in spec.variables.items():
            words += ["--setenv", name, value]
        return list(map(str, [*words, "--remount-ro", "/"]))

    def _limits(self, spec):
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        (folder / "cpu.max").write_text(f"{int(spec.cpus * 1000) if spec.cpus else 'max'} 1000\n")
        (folder / "memory.max").write_text(f"{spec.memory or 'max'}\n")
        (folder / "memory.stat").write_text("anon 0\nshmem 0\n")
        return folder


class Container(Process):
    def __init__(self, runtime, spec, host):
        self.spec, self.host, self._runtime = spec, host, runtime
        self._words = runtime.words(spec, host)
        super().__init__([*self._words, *spec.command])

    def succeeds(self, command):
        self.check_running()
        return not subprocess.run([*self._words, *command], capture_output=True).returncode

    def terminate(self):
        [first] = psutil.Process(self.process.pid).children()
        first.send_signal(signal.SIGTERM)

    def stop(self):
        """It must end cleanly within its grace period."""
        self.terminate()
        self.await_end()

    def await_end(self):
        assert self.process.wait(self.spec.grace) == 0
        assert "Traceback" not in self.output
        self._runtime.forget(self.host)
