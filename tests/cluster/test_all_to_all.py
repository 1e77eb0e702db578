"""The MoE all-to-all at R1's width, with one rank, whose rows still go through the collective."""

import pytest
import torch
from torch import distributed

from finback.graph.ops import AllToAll
from finback.runners.torch import collectives
from finback.runners.torch.all_to_all import dispatch_and_combine


@pytest.fixture
def sent(tmp_path, monkeypatch):
    """Returns a list to which each collective adds the bytes that it sent."""
    sizes = []
    for name in ("gather_rows", "all_to_all_rows"):
        real = getattr(collectives, name)
        monkeypatch.setattr(collectives, name, lambda x, f=real: sizes.append(x.nbytes) or f(x))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", f"file://{tmp_path}/ranks", rank=0, world_size=1)
    yield sizes
    distributed.destroy_process_group()


def test_narrow_wires_send_less_and_lose_little(sent):
    x = torch.randn(16, 7168, generator=torch.Generator().manual_seed(0))
    x *= 10 ** torch.linspace(-3, 3, 16)[:, None]
    chosen, weights = torch.arange(8, dtype=torch.int32).expand(16, 8), torch.ones(16, 8)

    def trip(all_to_all):
        back = dispatch_and_combine(
            x, chosen, weights, 16, lambda rows, *_: rows, all_to_all, torch.bfloat16
        )
        return *sent[-2:], ((back - x).norm(dim=1) / x.norm(dim=1)).max()

    there, home, error = trip(AllToAll())
    assert home == 2 * x.numel() and error < 0.002
    narrow, same, error = trip(AllToAll(fp4_dispatch=True))
    assert (round(narrow / there, 2), same) == (0.27, home) and 0.05 < error < 0.125
    same, narrow, error = trip(AllToAll(fp8_combine=True))
    assert (round(narrow / home, 2), same) == (0.52, there) and 0.01 < error < 0.03
