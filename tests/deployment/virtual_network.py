"""Virtual machines built from Linux namespaces, on a bridge with no route out. Requires root.

Each has its own address, name, processes, /tmp and home, and sees no other's files. They share
only the system and this Python environment.
"""

import os
import shlex
import shutil
import subprocess
import sys
import time

NETWORK = "10.77.0"
HOME = "/tmp/home"
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "AWS_EC2_METADATA_DISABLED": "true"}

_BOOT_SCRIPT = """
set -e
hostname "$NAME"
mount --bind "$DISK/passwd" /etc/passwd
mount --bind "$DISK/hosts" /etc/hosts
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
case $VENV in /tmp/*) mount --mkdir --bind "$VENV" "$DISK/${VENV#/tmp/}" ;; esac
mount --rbind "$DISK" /tmp
mkdir /run/sshd
ip link set lo up
echo booted
read -r  # until the test closes this pipe, or dies
"""


def wait_until(condition, description, timeout_seconds=600):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{description} did not happen in {timeout_seconds} s"
        time.sleep(0.1)
    return result


class Machine:
    def __init__(self, disk, host_number):
        self.name, self.address, self.disk = disk.name, f"{NETWORK}.{host_number}", disk
        self.home = disk / "home"
        self.home.mkdir(parents=True)
        (disk / "hosts").write_text(f"127.0.0.1 localhost\n{self.address} {self.name}\n")
        (disk / "passwd").write_text(
            f"root:x:0:0::{HOME}:/bin/bash\nsshd:x:100:65534::/run/sshd:/bin/false\n"
        )
        self._processes = []
        self._init = subprocess.Popen(
            ["unshare", "-npmuf", "--mount-proc", "--kill-child", "bash", "-c", _BOOT_SCRIPT],
            env=os.environ | {"NAME": self.name, "DISK": str(disk), "VENV": sys.prefix},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.pid = self._init.pid
        assert self._init.stdout.readline() == b"booted\n"

    def start(self, command, log):
        """Run a shell command in the background, with its output in the file `log`."""
        pid_namespace = f"--pid=/proc/{self.pid}/ns/pid_for_children"
        nsenter = ["nsenter", f"-t{self.pid}", "-n", "-m", "-u", pid_namespace]
        path = f"{sys.prefix}/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        with (self.disk / log).open("w") as output:
            process = subprocess.Popen(
                [*nsenter, "bash", "-c", f"cd; {command}"],
                env=ENVIRONMENT | {"HOME": HOME, "PATH": path, "OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._processes.append(process)
        return process

    def run(self, command, expected_code=0, timeout_seconds=900):
        log = f"command-{len(self._processes)}.log"
        exit_code = self.start(command, log).wait(timeout_seconds)
        output = (self.disk / log).read_text()
        assert exit_code == expected_code, (
            f"`{command}` on {self.name} exited with {exit_code}:\n{output[-6000:]}"
        )
        return output

    def power_off(self):
        """Take the link down first, so that no peer sees its connections close."""
        if self._init.poll() is None:
            self.start("ip link set eth0 down", "off.log").wait()
            self._init.kill()
            self._init.communicate()
            for process in self._processes:
                process.wait()


class VirtualNetwork:
    """A network of machines. The bridge is in the namespace of the `laptop` machine."""

    def __init__(self, directory):
        self._directory = directory
        self.laptop = Machine(directory / "laptop", 1)
        self._machines = [self.laptop]
        self.laptop.run(
            f"ip link add eth0 type bridge && ip address add {self.laptop.address}/24 dev eth0 && "
            "ip link set eth0 up && mkdir .ssh && "
            "ssh-keygen -qN '' -t ed25519 -f .ssh/trident_sweep"
        )

    def boot(self, name, host_number, home_files):
        """Start a machine with an SSH server, whose home directory is a copy of `home_files`."""
        machine = Machine(self._directory / name, host_number)
        self._machines.append(machine)
        port = f"port{len(self._machines)}"
        link_command = (
            f"ip link add {port} up master eth0 type veth peer name eth0 netns {machine.pid}"
        )
        subprocess.run(
            ["nsenter", f"-t{self.laptop.pid}", "-n", *shlex.split(link_command)], check=True
        )
        shutil.copytree(home_files, machine.home, dirs_exist_ok=True)
        shutil.copy(self.laptop.home / ".ssh/trident_sweep.pub", machine.disk / "authorized")
        (machine.disk / "sshd_config").write_text(
            "HostKey /tmp/host_key\nAuthorizedKeysFile /tmp/authorized\nStrictModes no\n"
            "PasswordAuthentication no\nUsePAM no\nPidFile none\n"
            f"SetEnv {' '.join(f'{name}={value}' for name, value in ENVIRONMENT.items())}\n"
        )
        machine.run(
            f"ip address add {machine.address}/24 dev eth0 && ip link set eth0 up && "
            "ssh-keygen -qN '' -t ed25519 -f /tmp/host_key && /usr/sbin/sshd -f /tmp/sshd_config"
        )
        return machine

    def close(self):
        for machine in reversed(self._machines):
            machine.power_off()
