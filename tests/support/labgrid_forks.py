"""A fork server for labgrid-client, which saves its import time of about a second on each call.

Run it with labgrid's Python and a folder. It writes a `labgrid-client` there, and serves calls until its stdin closes.
"""

import json
import os
import signal
import socket
import sys
import threading
import traceback

_CALLER = """#!/bin/sh
exec {python} -I -S {script} {address} "$@"
"""


def call(address, words):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        socket.send_fds(server, [json.dumps([words, dict(os.environ)]).encode()], [0, 1, 2])
        sys.exit(int(server.recv(8) or 1))


def serve(folder):
    import shlex

    from labgrid.remote.client import main

    listener, address = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), f"{folder}/socket"
    listener.bind(address)
    listener.listen()
    names = {"python": sys.executable, "script": __file__, "address": address}
    with open(os.open(f"{folder}/labgrid-client", os.O_WRONLY | os.O_CREAT, 0o700), "w") as file:
        file.write(_CALLER.format_map({key: shlex.quote(value) for key, value in names.items()}))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    _end_after(lambda: os.read(0, 1))
    print("ready")
    while True:
        with listener.accept()[0] as caller:
            if not os.fork():
                try:
                    _answer(caller, main)
                finally:
                    os._exit(0)


def _answer(caller, main):
    message, descriptors, _, _ = socket.recv_fds(caller, 2**17, 3)
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
    words, environment = json.loads(message)
    sys.argv = ["labgrid-client", *words]
    os.environ.clear()
    os.environ.update(environment)
    _end_after(lambda: caller.recv(1))  # the caller was killed
    try:
        code = main()
    except SystemExit as ending:
        code = ending.code
    except Exception:
        traceback.print_exc()
        code = 1
    caller.send(str(code or 0).encode())


def _end_after(wait):
    threading.Thread(target=lambda: (wait(), os._exit(0)), daemon=True).start()


if __name__ == "__main__":
    call(sys.argv[1], sys.argv[2:]) if sys.argv[2:] else serve(sys.argv[1])
