"""Stands in for `python`: has `server.py` run the command, and passes on files, signals and the status."""

import json
import os
import signal
import socket
import sys

address, python, *words = sys.argv[1:]
files = [int(name) for name in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{name}")]
request = {
    "python": python,
    "words": words,
    "files": files,
    "folder": os.getcwd(),
    "environment": dict(os.environ),
}
server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
server.connect(address)
socket.send_fds(server, [json.dumps(request).encode()], files)
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: server.send(bytes([number])))
status = int(server.recv(8))
if status < 0:
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
sys.exit(status)
