import socket

import pytest
import torch.distributed as dist

from rankwise._common.addresses import free_port


def a_port_of_the_kernels_choice():
    with socket.create_server(("127.0.0.1", 0)) as other:
        return other.getsockname()[1]


@pytest.mark.parametrize("address", ["", "127.0.0.1"])
def test_a_free_port_is_not_given_to_another_socket(address):
    ports = {free_port(address) for _ in range(30)}
    assert not ports & {a_port_of_the_kernels_choice() for _ in range(5000)}


@pytest.mark.parametrize("use_libuv", [True, False])
@pytest.mark.parametrize("address", ["", "127.0.0.1"])
def test_torchs_store_can_listen_on_a_free_port(address, use_libuv):
    port = free_port(address)
    assert dist.TCPStore("127.0.0.1", port, 1, is_master=True, use_libuv=use_libuv).port == port
