"""Writes a buffer through Mooncake's transfer engine, and checks it at the other end.

Usage: mooncake_transfer.py SENDER RECEIVER BYTES
"""

import ctypes
import os
import random
import sys

from mooncake.engine import TransferEngine


def open_engine(device: str, size: int) -> tuple[TransferEngine, ctypes.Array[ctypes.c_char]]:
    """An engine that finds its peers with no metadata server, and its registered memory."""
    engine, memory = TransferEngine(), ctypes.create_string_buffer(size)
    if engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", device) != 0:
        sys.exit(f"Mooncake cannot start on {device}")
    if engine.register_memory(ctypes.addressof(memory), size) != 0:
        sys.exit(f"Mooncake cannot register memory on {device}")
    return engine, memory


def receive(device: str, data: bytes, to_sender: int, from_sender: int) -> None:
    engine, memory = open_engine(device, len(data))
    os.write(to_sender, f"{engine.get_rpc_port()} {ctypes.addressof(memory)}".encode())
    os.read(from_sender, 1)
    if memory.raw != data:
        sys.exit("mismatch: the receiver has other data")


def send(device: str, data: bytes, from_receiver: int) -> None:
    engine, memory = open_engine(device, len(data))
    memory.raw = data
    port, address = map(int, os.read(from_receiver, 100).split())
    if engine.transfer_sync_write(f"127.0.0.1:{port}", ctypes.addressof(memory), address, len(data)) != 0:
        sys.exit("Mooncake's write failed")


def main() -> None:
    sender, receiver, size = sys.argv[1:]
    data = random.Random(1).randbytes(int(size))
    (from_receiver, to_sender), (from_sender, to_receiver) = os.pipe(), os.pipe()
    if os.fork() == 0:
        os.close(to_receiver)
        return receive(receiver, data, to_sender, from_sender)
    os.close(to_sender)
    send(sender, data, from_receiver)
    os.close(to_receiver)
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))


if __name__ == "__main__":
    main()
