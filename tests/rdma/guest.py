"""Run pytest in a QEMU guest that has a Soft-RoCE device: real verbs, and no NIC.

    python -m tests.rdma.guest PYTEST_ARGUMENTS...

The guest boots Debian's kernel under software emulation, has no network to the outside, and sees
this machine's files read-only. It can write only to build/rdma/shared.
"""

import lzma
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "build" / "rdma"
SHARED = WORK / "shared"
PACKAGES = {
    "qemu-system-x86_64": "qemu-system-x86",
    "ibv_devinfo": "ibverbs-utils ibverbs-providers",
    "rdma": "iproute2",
    "modprobe": "kmod",
    "cpio": "cpio",
    "apt-get": "apt",
}
# rxe loads crc32_generic by name, so no dependency list has it.
MODULES = ["virtio_pci", "9pnet_virtio", "9p", "dummy", "crc32_generic", "rdma_rxe", "rdma_ucm"]
SECONDS = 3600
NINE_P = "-t 9p -o trans=virtio,version=9p2000.L,msize=524288"


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


def unpacked(package):
    """A Debian package's files, without installing it."""
    folder = WORK / package
    if not folder.exists():
        run("apt-get", "download", package, cwd=WORK)
        [archive] = WORK.glob(f"{package}_*.deb")
        run("dpkg-deb", "--extract", archive, WORK / "partial")
        (WORK / "partial").rename(folder)
        archive.unlink()
    return folder


def kernel():
    depends = run("apt-cache", "depends", "linux-image-amd64", text=True)
    return unpacked(re.search(r"Depends: (linux-image-\S+)", depends)[1])


def initramfs(linux):
    """It loads the modules, and then moves into this machine's root."""
    tree = WORK / "initramfs"
    shutil.rmtree(tree, ignore_errors=True)
    (tree / "root").mkdir(parents=True)
    shutil.copy(next(unpacked("busybox-static").rglob("bin/busybox")), tree)
    if not (linux / "lib").exists():
        (linux / "lib").symlink_to("usr/lib")
    [version] = os.listdir(linux / "lib" / "modules")
    run("depmod", "--basedir", linux, version)
    listing = run("modprobe", "-d", linux, "-S", version, "--show-depends", "-a", *MODULES)
    steps = []
    for path in map(Path, dict.fromkeys(re.findall(r"insmod (\S+)", listing.decode()))):
        code = path.read_bytes()
        (tree / path.stem).write_bytes(lzma.decompress(code) if path.suffix == ".xz" else code)
        steps.append(f"insmod /{path.stem}")
    steps += [
        f"mount {NINE_P},ro,cache=loose host /root",
        f"mount {NINE_P} shared {shlex.quote(f'/root{SHARED}')}",
        "mount -t proc proc /root/proc",
        "mount -t sysfs sysfs /root/sys",
        "mount -t devtmpfs devtmpfs /root/dev",
        "mkdir /root/dev/shm",
        "mount -t tmpfs tmpfs /root/dev/shm",
        f"chroot /root /bin/bash {shlex.quote(str(SHARED / 'job'))}",
        "poweroff -f",
    ]
    (tree / "init").write_text("\n/busybox ".join(["#!/busybox sh", *steps]) + "\n")
    (tree / "init").chmod(0o755)
    names = "\n".join(os.listdir(tree)).encode()
    archive = WORK / "initramfs.cpio"
    archive.write_bytes(run("cpio", "--create", "--format=newc", "--quiet", input=names, cwd=tree))
    return archive


def system_verbs():
    """NIXL's own libibverbs has no provider for Soft-RoCE, so the system's take its names."""
    folder, bundled = WORK / "verbs", Path(find_spec("nixl_cu13").origin).parents[1]
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name in ("libibverbs", "libmlx5"):
        for path in bundled.glob(f"nixl_cu13.libs/{name}-*"):
            (folder / path.name).symlink_to(f"/usr/lib/x86_64-linux-gnu/{name}.so.1")
    return folder


def job(arguments):
    environment = {
        "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
        "HOME": "/dev/shm",
        "TMPDIR": "/dev/shm",
        "NUMBA_CACHE_DIR": SHARED / "numba",
        "LD_LIBRARY_PATH": system_verbs(),
        "UCX_TLS": "rc",  # Or two processes of one guest would meet in shared memory.
        "TEST_RDMA_PORT": "rxe0:1",
    }
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--timeout=900", *arguments]
    return f"""
        export {shlex.join(f"{name}={value}" for name, value in environment.items())}
        ulimit -l unlimited
        ulimit -n 8192
        ip link set lo up
        ip link add wire type dummy
        ip address add 192.0.2.1/24 dev wire
        ip link set wire up
        rdma link add rxe0 type rxe netdev wire
        cd {shlex.quote(str(ROOT))}
        {shlex.join(pytest)}
        echo $? > {shlex.quote(str(SHARED / "status"))}
    """


def main(arguments):
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if missing := [package for program, package in PACKAGES.items() if not shutil.which(program)]:
        return f"make test-rdma needs Debian on x86-64, and: apt-get install {' '.join(missing)}"
    SHARED.mkdir(parents=True, exist_ok=True)
    (SHARED / "job").write_text(job(arguments))
    (status := SHARED / "status").unlink(missing_ok=True)
    linux = kernel()
    options = "-accel tcg -cpu max -smp 2 -m 6G -nic none -no-reboot"
    options += " -display none -monitor none -serial stdio"
    command = ["qemu-system-x86_64", *options.split(), "-initrd", initramfs(linux)]
    command += ["-kernel", next(linux.glob("boot/vmlinuz-*"))]
    command += ["-append", "console=ttyS0 quiet panic=-1 mitigations=off"]
    for share in ("/,mount_tag=host,readonly=on,multidevs=remap", f"{SHARED},mount_tag=shared"):
        command += ["-virtfs", f"local,security_model=none,path={share}"]
    subprocess.run(command, stdin=subprocess.DEVNULL, timeout=SECONDS, check=True)
    return int(status.read_text()) if status.exists() else "the guest stopped before the tests did"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
