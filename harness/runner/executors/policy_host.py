"""Calls policies written in plain Python. In real time each has its own thread, so it cannot delay the tick."""

import threading
import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np

from twinrig.config.user_code import UserCode, is_twinrig_module
from twinrig.graph.build import RunGraph
from twinrig.loop.instance import Instance, Memory
from twinrig.loop.layout import Values
from twinrig.models.policies.mailbox import Slot
from twinrig.record.events import FilesOpened
from twinrig.record.writer import RunWriter
from twinrig.runner.plan import hashes_of
from twinrig.sdk.component import BlockSpec, HostedFunction
from twinrig.util.errors import Blocked
from twinrig.util.reason_codes import ReasonCode

_POLL_S = 0.0002
Abort = Callable[[str, ReasonCode], None]


class PolicyHosts:
    """The hosts of a run's Python policies. It is false if there are none."""

    def __init__(self, graph: RunGraph, writer: RunWriter) -> None:
        self._graph, self._writer = graph, writer
        self._components = {part.key: part for part in graph.binding.components if part.spec.hosted}
        self._hosts: dict[str, PolicyHost] = {}

    def __bool__(self) -> bool:
        return bool(self._components)

    def start(self, instance: Instance) -> None:
        """Create each policy before arming, since loading a model can outlast `command_age`. Raises Blocked."""
        writer = self._writer

        def abort(reason: str, code: ReasonCode) -> None:
            writer.add_abort(code, reason)
            instance.request_stop()

        for key, part in self._components.items():
            self._hosts[key] = PolicyHost(instance, self._graph.parts.mailboxes[key], part.spec, abort)
            if self._graph.rig.realtime:
                self._hosts[key].serve_in_background()

    def serve(self) -> None:
        """In virtual time, answer the tick's latest request to each policy."""
        if not self._graph.rig.realtime:
            for host in self._hosts.values():
                host.serve()

    def end(self) -> None:
        for host in self._hosts.values():
            host.end()

    def record_files_opened(self) -> None:
        """Add to each policy's fingerprint the files that it first opened after it was started."""
        for key, host in self._hosts.items():
            identity = self._components[key].identity
            if late := {path: sha for path, sha in host.files_used().items() if identity.files.get(path) != sha}:
                self._writer.update_identities(hashes_of(key, identity.with_files(late)))
                self._writer.keep_copies(f"{key}-opened", late)
                self._writer.add_event(FilesOpened(component=key, files=[str(path) for path in late]))


class PolicyHost:
    """Exchanges inputs and outputs between the tick and one Python policy, through a mailbox in shared memory."""

    def __init__(self, instance: Instance, mailbox: Memory, spec: BlockSpec, abort: Abort) -> None:
        assert spec.hosted
        self._create, self._abort, self._first_output = spec.hosted, abort, Slot.INPUTS + spec.exchanged[0]
        self._mailbox = instance.array(
            mailbox, np.dtype(np.float64), self._first_output + spec.exchanged[1], Values.dtype.itemsize
        )
        self._starts = 1.0
        self._ended = threading.Event()
        self._loaded_code: list[UserCode] = []
        try:
            self._function = self._start()
        except (Exception, SystemExit) as error:
            raise Blocked(f"the policy could not be started: {_describe(error)}") from error

    def files_used(self) -> dict[Path, str]:
        """Return the digest of each file that the policy has imported or read so far."""
        return {path: digest for code in list(self._loaded_code) for path, digest in code.files().items()}

    def serve_in_background(self) -> None:
        self._mailbox[Slot.LATENCY] = 0.0
        threading.Thread(target=self._serve_until_ended, name="twinrig policy", daemon=True).start()

    def end(self) -> None:
        self._ended.set()

    def serve(self) -> None:
        """Call the policy, if the tick has posted new inputs."""
        mailbox = self._mailbox
        if mailbox[Slot.ASKED] == mailbox[Slot.ANSWERED] or self._ended.is_set():
            return
        try:
            if mailbox[Slot.STARTS] != self._starts:  # a fault has restarted the policy
                self._starts, self._function = mailbox[Slot.STARTS], self._start()
            inputs = mailbox[Slot.INPUTS : self._first_output].tolist()
            mailbox[self._first_output :] = self._function(inputs, float(mailbox[Slot.TIME]))
        except (Exception, SystemExit) as error:
            if not self._ended.is_set():
                self._abort(f"the policy raised {_describe(error)}", ReasonCode.POLICY_RAISED)
            self.end()
        else:
            mailbox[Slot.ANSWERED] = mailbox[Slot.ASKED]

    def _start(self) -> HostedFunction:
        function, code = self._create()
        if code:
            self._loaded_code.append(code)
        return function

    def _serve_until_ended(self) -> None:
        while not self._ended.wait(_POLL_S):
            self.serve()


def _describe(error: BaseException) -> str:
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    is_user_code = not is_twinrig_module(frame.f_globals.get("__name__"))
    return f"{type(error).__name__}: {error}" + (f" ({frame.f_code.co_filename}:{line})" if is_user_code else "")
