"""A link with delay: a relay of IP packets between two TUN devices, as netem is often missing.

It runs as a process of its own. Packets wait whole, so handshakes and slow start take their time.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

ROUND_TRIP = 0.030
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TUN, IFF_NO_PI, IFF_VNET_HDR = 0x1, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x1, 0x2


def open_device(name: str) -> int:
    """It is in this thread's network namespace, and lasts while the descriptor is open."""
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), flags))
    # As with a network card, a burst of segments is passed on as one, which keeps the relay cheap.
    fcntl.ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    return device


def relay(one: int, other: int) -> None:
    onward = {one: other, other: one}
    waiting: deque[tuple[float, int, bytes]] = deque()
    while True:
        pause = max(0, waiting[0][0] - time.monotonic()) if waiting else None
        for device in select.select([one, other], [], [], pause)[0]:
            packet = os.read(device, 1 << 17)
            waiting.append((time.monotonic() + ROUND_TRIP / 2, onward[device], packet))
        while waiting and waiting[0][0] <= time.monotonic():
            os.write(*waiting.popleft()[1:])


if __name__ == "__main__":
    # A busy client should not lengthen the link.
    with suppress(PermissionError):
        os.nice(-20)
    relay(*map(int, sys.argv[1:]))
