"""A loopback proxy that adds 2 ms to each round trip. Its arguments are its own port and the server's."""

import socket
import sys
import time
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread

from tests.servers import HOST

ONE_WAY = 0.001


def receive(source, in_flight):
    with suppress(OSError):
        while data := source.recv(1 << 20):
            in_flight.put((time.monotonic() + ONE_WAY, data))
    in_flight.put(None)


def deliver(in_flight, target):
    with suppress(OSError):
        for arrival, data in iter(in_flight.get, None):
            time.sleep(max(0, arrival - time.monotonic()))
            target.sendall(data)
        target.shutdown(socket.SHUT_RDWR)


def serve(port, server_port):
    listener = socket.create_server((HOST, port))
    while True:
        ends = listener.accept()[0], socket.create_connection((HOST, server_port))
        for source, target in (ends, ends[::-1]):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            in_flight = SimpleQueue()
            Thread(target=receive, args=[source, in_flight]).start()
            Thread(target=deliver, args=[in_flight, target]).start()


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
