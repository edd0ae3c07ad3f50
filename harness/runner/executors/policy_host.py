"""Serves a policy written in plain Python. In real time it has a thread of its own, so it cannot delay the tick."""

import threading
import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np

from twinrig.config.user_code import UserCode, is_twinrigs
from twinrig.loop.instance import Instance, Memory
from twinrig.loop.layout import Values
from twinrig.models.policies.mailbox import Slot
from twinrig.sdk.component import BlockSpec, HostedFunction
from twinrig.util.errors import Blocked
from twinrig.util.reason_codes import ReasonCode

_POLL_S = 0.0002


def _describe(error: BaseException) -> str:
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    is_ours = is_twinrigs(frame.f_globals.get("__name__"))
    return f"{type(error).__name__}: {error}" + ("" if is_ours else f" ({frame.f_code.co_filename}:{line})")


class PolicyHost:
    def __init__(
        self, instance: Instance, mailbox: Memory, design: BlockSpec, abort: Callable[[str, ReasonCode], None]
    ) -> None:
        """The function is made now, since loading a model can take longer than a command may age."""
        assert design.hosted
        self._make, self._abort, self._outputs_at = design.hosted, abort, Slot.INPUTS + len(design.reads)
        self._box = instance.array(
            mailbox, np.dtype(np.float64), self._outputs_at + len(design.writes), Values.dtype.itemsize
        )
        self._starts = 1.0
        self._ended = threading.Event()
        self._copies: list[UserCode] = []
        try:
            self._function = self._start()
        except (Exception, SystemExit) as error:
            raise Blocked(f"the policy could not be started: {_describe(error)}") from error

    def files_used(self) -> dict[Path, str]:
        """Return the digest of each file that the policy has imported or read so far."""
        return {path: digest for code in list(self._copies) for path, digest in code.files().items()}

    def serve_in_background(self) -> None:
        self._box[Slot.LATENCY] = 0.0
        threading.Thread(target=self._serve_until_ended, name="twinrig policy", daemon=True).start()

    def end(self) -> None:
        self._ended.set()

    def serve(self) -> None:
        box = self._box
        if box[Slot.ASKED] == box[Slot.ANSWERED] or self._ended.is_set():
            return
        try:
            if box[Slot.STARTS] != self._starts:
                self._starts, self._function = box[Slot.STARTS], self._start()
            box[self._outputs_at :] = self._function(
                box[Slot.INPUTS : self._outputs_at].tolist(), float(box[Slot.TIME])
            )
        except (Exception, SystemExit) as error:
            if not self._ended.is_set():
                self._abort(f"the policy raised {_describe(error)}", ReasonCode.POLICY_RAISED)
            self.end()
        else:
            box[Slot.ANSWERED] = box[Slot.ASKED]

    def _start(self) -> HostedFunction:
        step, code = self._make()
        self._copies += [code] if code else []
        return step

    def _serve_until_ended(self) -> None:
        while not self._ended.wait(_POLL_S):
            self.serve()
