"""Runs and posteriors store the hashes of blocks, so tuning the tick must not change them."""

import sys

import pytest

from twinrig.loop.block import block


@block(reads=["speed"], writes=["torque"], parameters=["gain"], state=["total"])
def hold(inputs, outputs, gains, state, clock):
    state.total += inputs.speed * clock.dt_s
    outputs.torque = gains.gain * state.total


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a hash is of bytecode, and this one is Python 3.11's")
def test_a_block_keeps_the_hash_that_it_was_released_with():
    assert hold.code_hash == "d600ab846d91fb6769b3a1f60b2b2c386a4cbfca2a8c434333ca6def79ca2612"
