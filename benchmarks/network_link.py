"""Times a ResNet-18 message between a coordinator and one site. network_link.sh runs it.

Usage: network_link.py FOLDER [RATE_IN_BITS]. A plain TCP socket then moves as many bytes.
Both ends are on one host, so they read the same clock.
"""

import socket
import statistics
import sys
import time

import torch
import torchvision

from fastkl.network import load_member
from fastkl.network.channel import NetworkChannel

REPEATS, PAUSE, PLAIN_PORT = 5, 1.0, 7444
"""The link is idle for a pause before each message, as it is while the sites train."""


def receive_plain(link, size):
    rest = memoryview(bytearray(size))
    while len(rest):
        rest = rest[link.recv_into(rest) :]


def site(member, state, size):
    def answer(client, request, arguments):
        arrived = time.monotonic()
        if request == "down":
            return arrived
        time.sleep(PAUSE)
        return [time.monotonic(), state]

    channel = NetworkChannel(member)
    for _ in range(2 * REPEATS):
        channel.serve(answer)
    with socket.create_connection((member.address.rpartition(":")[0], PLAIN_PORT)) as link:
        for _ in range(REPEATS):
            receive_plain(link, size)
            link.sendall(f"{time.monotonic():32f}".encode())


def coordinator(member, state, size, rate):
    listener, channel = socket.create_server(("", PLAIN_PORT)), NetworkChannel(member)
    channel.admit(120)
    times = {"fastkl, to the site": [], "fastkl, from the site": [], "Plain TCP, without TLS": []}
    down, up, plain = times.values()
    for _ in range(REPEATS):
        time.sleep(PAUSE)
        start = time.monotonic()
        ((_, arrived),) = channel.call("down", {0: {"state": state}}, None)
        down.append(arrived - start)
        ((_, (start, returned)),) = channel.call("up", {0: {}}, None)
        up.append(time.monotonic() - start)
        assert all(torch.equal(state[name], returned[name]) for name in state)
    delay, payload = channel.status().sites[0].delay, bytes(size)
    with listener, listener.accept()[0] as link:
        for _ in range(REPEATS):
            time.sleep(PAUSE)
            start = time.monotonic()
            link.sendall(payload)
            plain.append(float(link.recv(32, socket.MSG_WAITALL)) - start)
    print(f"{size / 1e6:.1f} MB; the last heartbeat's round trip took {1000 * delay:.0f} ms\n")
    print("| Message | Seconds, median | Share of the link's rate | First | Slowest |")
    print("| --- | --- | --- | --- | --- |")
    for name, seconds in times.items():
        median = statistics.median(seconds)
        shares = [f"{8 * size / rate / taken:.1%}" for taken in (median, seconds[0], max(seconds))]
        print(f"| {name} | {median:.2f} | {' | '.join(shares)} |")


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    own, weights = load_member(sys.argv[1]), torchvision.models.resnet18().state_dict()
    total = sum(tensor.nbytes for tensor in weights.values())
    if own.is_coordinator:
        coordinator(own, weights, total, float(sys.argv[2]))
    else:
        site(own, weights, total)
