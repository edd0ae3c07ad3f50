"""A python-can plug-in that runs in the bridge process. A test controls it over the socket that `channel` names."""

import pickle
import select
import socket
import time

import can


class MockBus(can.BusABC):
    """A bus to which the test sends a message to receive, an exception to raise, or a dict of attributes to set."""

    state = can.BusState.ACTIVE
    send_error = receive_error = None
    send_takes_s = 0

    def __init__(self, channel: str, fd: bool = False, label: str = "mock", gain: float = 1.0, **kwargs):
        self._test = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._test.connect(f"\0{channel}")
        self.channel_info = label
        self._notify_test({"fd": fd, "label": label, "gain": gain, "serial": kwargs.get("serial"), **kwargs})
        super().__init__(channel)

    def send(self, message, timeout=None):
        time.sleep(self.send_takes_s)
        if self.send_error:
            raise self.send_error
        self._notify_test(message)

    def _recv_internal(self, timeout):
        if self.receive_error:
            raise self.receive_error
        if not select.select([self._test], [], [], timeout)[0]:
            return None, False
        injected = pickle.loads(self._test.recv(4096))
        if isinstance(injected, Exception):
            raise injected
        if isinstance(injected, dict):
            vars(self).update(injected)
            self._notify_test("set")
            return None, False
        return injected, False

    def flush_tx_buffer(self):
        self._notify_test("flushed")

    def shutdown(self):
        super().shutdown()
        self._notify_test("shut down")

    def _notify_test(self, event):
        self._test.send(pickle.dumps(event))
