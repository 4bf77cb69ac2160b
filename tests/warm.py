"""Runs the command line as a fork of a process that has done the imports, which are most of a short command's time.

The fork has its own folder, environment, pipes and exit status, and ends as any interpreter does.
"""

import contextlib
import gc
import importlib
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

MODULES = (
    *("numcodecs.blosc", "numpy.ma", "pyarrow.compute", "pyarrow.parquet", "yaml"),
    *("featcache.builder.build", "featcache.cli", "featcache.dataset.dataset", "featcache.ledger.index"),
)
# Parts of the names of the variables that the interpreter or those modules read as they load.
READ_AT_START = ("PYTHON", "LC_", "LANG", "LD_", "_THREADS", "ARROW", "MALLOC")
NO_BYTECODE = "PYTHONDONTWRITEBYTECODE"


def start_variables(env):
    return {name: env[name] for name in env if name != NO_BYTECODE and any(part in name for part in READ_AT_START)}


class Warm:
    def __init__(self):
        self._variables = start_variables(os.environ)
        self._control, theirs = socket.socketpair()
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, __file__, str(theirs.fileno())],
                env={"PYTHONHASHSEED": "0", **os.environ},
                pass_fds=[theirs.fileno()],
                # Python notes whether its streams can seek, so they are of the same kind as the forks'.
                **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
            )
        assert self._control.recv(1), self._server.communicate()[1].decode()

    def close(self):
        self._control.close()
        self._server.communicate()

    def can_run(self, env):
        return start_variables(env) == self._variables and threading.current_thread() is threading.main_thread()

    def run(self, args, *, env, cwd, input):
        """Like `subprocess.run`, in bytes."""
        ours, theirs = socket.socketpair()
        (stdin, feed), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
        given = [stdin, stdout, stderr, theirs.detach()]
        socket.send_fds(self._control, [b"."], given)
        for descriptor in given:
            os.close(descriptor)
        with ThreadPoolExecutor(3) as threads, ours, ours.makefile("rb") as answers:
            threads.submit(write, feed, input)
            outputs = threads.map(read, [out, err])
            ours.sendall(pickle.dumps((args, env, os.path.abspath(cwd or "."))))
            pid = pickle.load(answers)
            try:
                status = pickle.load(answers)
            except BaseException:  # the test has timed out
                os.kill(pid, signal.SIGKILL)
                raise
            return subprocess.CompletedProcess(args, status, *outputs)


def write(descriptor, data):
    with contextlib.suppress(BrokenPipeError), open(descriptor, "wb") as file:
        file.write(data)


def read(descriptor):
    with open(descriptor, "rb") as file:
        return file.read()


def serve(control):
    """Runs one command at a time. It returns only in a fork, with what that is to run."""
    while descriptors := socket.recv_fds(control, 1, 4)[1]:
        *streams, connection = descriptors
        with socket.socket(fileno=connection) as caller:
            with caller.makefile("rb") as file:
                request = pickle.load(file)
            pid = os.fork()
            for number, stream in enumerate(streams):
                if not pid:
                    os.dup2(stream, number)
                os.close(stream)
            if not pid:
                return request
            with contextlib.suppress(ConnectionError):
                caller.sendall(pickle.dumps(pid))
                caller.sendall(pickle.dumps(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
    sys.exit()


def main():
    del sys.path[0]
    from featcache.environment import worker_defaults

    os.environ.update(worker_defaults(os.environ))
    for name in MODULES:
        importlib.import_module(name)
    gc.freeze()
    with socket.socket(fileno=int(sys.argv[1])) as control:
        control.sendall(b".")
        args, env, cwd = serve(control)

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env, PYTHONHASHSEED=env.get("PYTHONHASHSEED", "0"))
    sys.dont_write_bytecode = bool(env.get(NO_BYTECODE))
    importlib.reload(sys.modules["featcache.pool.hazards"])  # it notes which descriptors a process began with
    sys.argv[1:] = args
    sys.path.insert(0, os.getcwd())
    runpy.run_module("featcache", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
