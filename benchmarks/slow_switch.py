"""An Ethernet switch that holds each frame for half a round trip. Many kernels lack netem."""

import selectors
import socket
import sys
import time
from collections import deque

SOL_PACKET, PACKET_VNET_HDR, SO_RCVBUFFORCE, EVERY_PROTOCOL = 263, 15, 33, 3
# With this header, large segments and unfinished checksums pass through as they are.
VNET_HEADER = 10


def open_port(number):
    port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(EVERY_PROTOCOL))
    port.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    port.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 25)
    port.bind((f"port{number}", 0))
    return port


def main(count, round_trip_ms):
    ports, selector = [open_port(number) for number in range(count)], selectors.DefaultSelector()
    for port in ports:
        selector.register(port, selectors.EVENT_READ)
    held, port_of = deque(), {}
    while True:
        for key, _ in selector.select(held[0][0] - time.monotonic() if held else None):
            frame = key.fileobj.recv(1 << 17)
            to, sender = (
                frame[VNET_HEADER : VNET_HEADER + 6],
                frame[VNET_HEADER + 6 : VNET_HEADER + 12],
            )
            port_of[sender] = key.fileobj
            targets = [port_of[to]] if to in port_of else [p for p in ports if p is not key.fileobj]
            held.append((time.monotonic() + round_trip_ms / 2000, frame, targets))
        while held and held[0][0] <= time.monotonic():
            _, frame, targets = held.popleft()
            for port in targets:
                port.send(frame)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
