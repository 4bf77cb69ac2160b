"""For the programs that the tests start, and that may import torch."""

import atexit
import gc
import os
import socket
import sys

# The garbage collector would take two fifths of their start and exit.
gc.set_threshold(200_000)
atexit.register(gc.freeze)
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def listen_on_loopback(store):
    """torch's TCPStore listens on every interface, whatever its host is, unless it is handed a socket."""
    start, ports = store.__init__, set()

    def start_on_loopback(self, host_name, port, world_size=None, is_master=False, *more, **options):
        is_shared = options.get("multi_tenant") and port in ports  # with a server that this process has already
        if is_master and not is_shared:
            listener = socket.create_server(("127.0.0.1", port))
            port = listener.getsockname()[1]
            ports.add(port)
            options["master_listen_fd"] = listener.detach()
        start(self, "127.0.0.1", port, world_size, is_master, *more, **options)

    store.__init__ = start_on_loopback


class ImportWatcher:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "torch.distributed.rendezvous":
            listen_on_loopback(sys.modules["torch._C._distributed_c10d"].TCPStore)


sys.meta_path.insert(0, ImportWatcher)
