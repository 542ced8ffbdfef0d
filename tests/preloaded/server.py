"""Imports the large libraries once, and forks a Python process for each request of `python.py`.

Importing them takes most of a short command's time. fedsim itself is imported afresh in each process.
"""

import gc
import json
import multiprocessing
import os
import runpy
import select
import signal
import socket
import sys
from contextlib import suppress
from fcntl import F_DUPFD, fcntl
from importlib import import_module

LIBRARIES = (
    "amqtt.broker",
    "cryptography.x509",
    "dp_accounting",
    "jinja2",
    "matplotlib.backends.backend_svg",
    "matplotlib.figure",
    "numba",
    "onnx",
    "onnxruntime",
    "pandas",
    "pyarrow.parquet",
    "pydantic",
    "rich.progress",
    "sklearn.datasets",
    "torch._dynamo",
    "torch.onnx",
    "typer",
)


def preload():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for name in LIBRARIES:
        import_module(name)
    sys.modules["numba"].njit(lambda: 0)()  # the first call fills Numba's tables of types
    gc.freeze()


def serve(listener):
    """Returns only in a forked process, with its request. The server ends when its input closes."""
    running = {}
    while True:
        endings = [ending for _, ending in running.values()]
        ready = select.select([0, listener, *running, *endings], [], [])[0]
        if 0 in ready:
            for process, _ in running.values():
                os.killpg(process, signal.SIGKILL)
            os._exit(0)
        for client, (process, ending) in list(running.items()):
            if ending in ready or client in ready:
                sent = b"" if ending in ready else client.recv(1)
                if sent:
                    os.kill(process, sent[0])
                else:
                    os.kill(process, signal.SIGKILL)
                    report_end(client, *running.pop(client))
        if listener in ready:
            client = listener.accept()[0]
            request, files, _, _ = socket.recv_fds(client, 2**20, 64)
            if not request:
                client.close()
                continue
            process = os.fork()
            if not process:
                for other in (listener, client, *running):
                    other.close()
                return json.loads(request), files
            os.setpgid(process, process)
            for file in files:
                os.close(file)
            running[client] = (process, os.pidfd_open(process))


def report_end(client, process, ending):
    status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
    os.close(ending)
    with client, suppress(ConnectionError):  # it may have been killed
        client.send(str(status).encode())


def take_over(request, files):
    """Become the process that the client would have been."""
    out_of_the_way = [fcntl(file, F_DUPFD, 512) for file in files]
    for file in files:
        os.close(file)
    for number, file in zip(request["files"], out_of_the_way, strict=True):
        os.dup2(file, number)
        os.close(file)
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", buffering=1, closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.path[1:1] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.executable = request["python"]
    multiprocessing.set_executable(sys.executable)
    sys.modules["numba"].core.config.reload_config()


def run(words):
    while words and words[0].startswith("-") and words[0] not in ("-c", "-m"):
        del words[0]
    if not words or words[0] == "-c":
        sys.path[0] = ""
        sys.argv = ["-c", *words[2:]]
        main = sys.modules["__main__"] = type(sys)("__main__")
        exec(words[1] if words else sys.stdin.read(), vars(main))
    elif words[0] == "-m":
        sys.path[0] = os.getcwd()
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.abspath(words[0]))
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")


def main():
    listener = socket.socket(fileno=int(sys.argv[1]))
    preload()
    request, files = serve(listener)
    take_over(request, files)
    run(request["words"])


if __name__ == "__main__":
    main()
