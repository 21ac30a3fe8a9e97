"""Two hosts joined by one cable, as network namespaces. The machine's own network is not touched."""

import contextlib
import shutil
import subprocess

# Processes on different hosts cannot see each other, so they cannot share memory either.
_OWN_PROCESSES = ["--pid", "--fork", "--mount-proc", "--kill-child"]


def why_unavailable():
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        return f"{', '.join(missing)} not installed"
    probe = ["unshare", "--net", *_OWN_PROCESSES, "ip", "link", "add", "type", "veth"]
    done = subprocess.run(probe, capture_output=True, text=True)
    return f"cannot make network namespaces: {done.stderr.strip()}" if done.returncode else None


class Host:
    def __init__(self, address, stack):
        self.address = address
        # The namespace lives as long as this process, which ends with its input.
        holder = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        self._holder = stack.enter_context(
            subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert self._holder.stdout.readline(), "the namespace was not made"
        self.pid = self._holder.pid
        self._enter = ["nsenter", f"--target={self.pid}", "--net"]

    def ip(self, arguments):
        subprocess.run([*self._enter, "ip", *arguments.split()], check=True)

    def command(self, *command):
        """Runs `command` on this host. Killing the process ends all that it has started."""
        return [*self._enter, "unshare", *_OWN_PROCESSES, *command]


@contextlib.contextmanager
def two_hosts():
    with contextlib.ExitStack() as stack:
        hosts = Host("192.0.2.1", stack), Host("192.0.2.2", stack)
        hosts[0].ip(f"link add cable type veth peer name cable netns {hosts[1].pid}")
        for host in hosts:
            host.ip(f"address add {host.address}/30 dev cable")
            host.ip("link set cable up")
            host.ip("link set lo up")
        yield hosts


def partition(hosts):
    """Packets go to a hardware address that nobody has, so they vanish and neither side gets an error."""
    for host, other in (hosts, hosts[::-1]):
        host.ip(f"neighbor replace {other.address} lladdr 02:00:00:00:00:99 dev cable nud permanent")
