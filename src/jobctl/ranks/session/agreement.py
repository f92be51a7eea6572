"""How all ranks come to the same decision at the same step."""

import os
import socket
import sys
import time
from typing import Any

from jobctl.core.debug_log import passing_over
from jobctl.core.store.rank_variables import RankVariables

_PATIENCE_S = 1800


class Agreement:
    """A vote among the ranks: through torch.distributed if the program has set it up, else a socket to rank 0."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank = rank
        self._world_size = world_size
        self._peers: list[socket.socket] = []

    def on_any_rank(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank has set it. Every rank must call this, so it is a barrier too."""
        if self._world_size == 1:
            return list(flags)
        torch: Any = sys.modules.get("torch")
        has_process_group = torch and torch.distributed.is_available() and torch.distributed.is_initialized()
        if has_process_group and not self._peers:
            return _vote_through_torch(torch, flags)
        own_bits = sum(flag << position for position, flag in enumerate(flags))
        all_bits = self._merge_bits(own_bits)
        return [bool(all_bits & (1 << position)) for position in range(len(flags))]

    def is_true_on_any_rank(self, flag: bool) -> bool:
        (result,) = self.on_any_rank(flag)
        return result

    def barrier(self) -> None:
        self.on_any_rank()

    def _merge_bits(self, bits: int) -> int:
        """Rank 0 collects every rank's bits, and sends their union back."""
        if not self._peers:
            self._peers = self._connect()
        if self._rank != 0:
            self._peers[0].sendall(bytes([bits]))
        for peer in self._peers:
            answer = peer.recv(1)
            if not answer:
                raise ConnectionError("Connection closed by peer: another rank is gone")
            bits |= answer[0]
        if self._rank == 0:
            for peer in self._peers:
                peer.sendall(bytes([bits]))
        return bits

    def _connect(self) -> list[socket.socket]:
        variables = RankVariables.read()
        assert variables.agreement_address and variables.agreement_password
        host, port = variables.agreement_address.rsplit(":", 1)
        password = variables.agreement_password.encode()
        if self._rank == 0:
            peers = self._accept_other_ranks(host, int(port), password)
        else:
            peers = [_connect_to_rank_0(host, int(port), password)]
        for peer in peers:
            peer.settimeout(None)
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return peers

    def _accept_other_ranks(self, host: str, port: int, password: bytes) -> list[socket.socket]:
        # Listen on every interface, since a node's own name may resolve to an address that other nodes cannot reach.
        interface = ""
        if socket.gethostbyname(host) == "127.0.0.1":
            interface = host
        peers: list[socket.socket] = []
        with socket.create_server((interface, port), backlog=self._world_size) as server:
            while len(peers) < self._world_size - 1:
                peer, _ = server.accept()
                if _sends_password(peer, password):
                    peers.append(peer)
                else:
                    peer.close()
        return peers


def _sends_password(peer: socket.socket, password: bytes) -> bool:
    peer.settimeout(10)
    with passing_over(OSError):
        return peer.recv(len(password), socket.MSG_WAITALL) == password
    return False


def _vote_through_torch(torch: Any, flags: tuple[bool, ...]) -> list[bool]:
    # The leading 0 keeps the tensor of a plain barrier from being empty.
    votes = torch.tensor([0, *flags], dtype=torch.int32, device=_voting_device(torch))
    torch.distributed.all_reduce(votes, op=torch.distributed.ReduceOp.MAX)
    return [bool(vote) for vote in votes.tolist()[1:]]


def _voting_device(torch: Any) -> str:
    if "nccl" not in torch.distributed.get_backend() or not torch.cuda.is_available():
        return "cpu"
    bound_device = getattr(torch.distributed.group.WORLD, "bound_device_id", None)
    if bound_device:
        return str(bound_device)
    current_index = torch.cuda.current_device()
    if current_index != 0:
        return f"cuda:{current_index}"
    # A script may move its model to its GPU and never call set_device. NCCL refuses two ranks on GPU 0.
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    return f"cuda:{local_rank % torch.cuda.device_count()}"


def _connect_to_rank_0(host: str, port: int, password: bytes) -> socket.socket:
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
