"""How all ranks come to the same decision at the same step."""

import os
import socket
import sys
import time
from typing import Any

_PATIENCE_S = 1800


class Agreement:
    """Uses torch.distributed if the program has set it up, and else a socket to rank 0."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._peers: list[socket.socket] = []

    def on_any_rank(self, *flags: bool) -> list[bool]:
        """Every rank must call this, so it is a barrier too."""
        if self._world_size == 1:
            return list(flags)
        torch: Any = sys.modules.get("torch")
        if not self._peers and torch and torch.distributed.is_available() and torch.distributed.is_initialized():
            votes = torch.tensor([0, *flags], dtype=torch.int32, device=_voting_device(torch))
            torch.distributed.all_reduce(votes, op=torch.distributed.ReduceOp.MAX)
            return [bool(vote) for vote in votes.tolist()[1:]]
        mask = self._merge(sum(flag << place for place, flag in enumerate(flags)))
        return [bool(mask >> place & 1) for place in range(len(flags))]

    def _merge(self, mask: int) -> int:
        self._peers = self._peers or self._connect()
        if self._rank != 0:
            self._peers[0].sendall(bytes([mask]))
        for peer in self._peers:
            answer = peer.recv(1)
            if not answer:
                raise ConnectionError("Connection closed by peer: another rank is gone")
            mask |= answer[0]
        if self._rank == 0:
            for peer in self._peers:
                peer.sendall(bytes([mask]))
        return mask

    def _connect(self) -> list[socket.socket]:
        host, port = os.environ["JOBCTL_AGREEMENT_ADDRESS"].rsplit(":", 1)
        password = os.environ["JOBCTL_AGREEMENT_PASSWORD"].encode()
        peers = self._accept(host, int(port), password) if self._rank == 0 else [_call(host, int(port), password)]
        for peer in peers:
            peer.settimeout(None)
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return peers

    def _accept(self, host: str, port: int, password: bytes) -> list[socket.socket]:
        peers: list[socket.socket] = []
        # A node's own name may resolve to an address that other nodes cannot reach.
        interface = host if socket.gethostbyname(host) == "127.0.0.1" else ""
        with socket.create_server((interface, port), backlog=self._world_size) as server:
            while len(peers) < self._world_size - 1:
                peer, _ = server.accept()
                peer.settimeout(10)
                try:
                    known = peer.recv(len(password), socket.MSG_WAITALL) == password
                except OSError:
                    known = False
                if known:
                    peers.append(peer)
                else:
                    peer.close()
        return peers


def _voting_device(torch: Any) -> str:
    if "nccl" not in torch.distributed.get_backend() or not torch.cuda.is_available():
        return "cpu"
    if bound := getattr(torch.distributed.group.WORLD, "bound_device_id", None):
        return str(bound)
    if chosen := torch.cuda.current_device():
        return f"cuda:{chosen}"
    # A script may move its model to its GPU and never call set_device. NCCL refuses two ranks on GPU 0.
    return f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"


def _call(host: str, port: int, password: bytes) -> socket.socket:
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        try:
            peer = socket.create_connection((host, port))
        except ConnectionRefusedError:  # rank 0 has not got this far
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)
        else:
            peer.sendall(password)
            return peer
