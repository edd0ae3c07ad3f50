"""Checks the Damiao driver and emulator against the bytes of damiao-motor."""

from support.impedance import AxisBench, check_access, check_command, check_feedback, commanding, sent_by
from twinrig.sdk import Activity, Message, State


def check(vector):
    bench, kind, fields = AxisBench(vector["dialect"]), vector["message"], dict(vector["fields"])
    message = Message(vector["id"], bytes.fromhex(vector["data"]))
    if kind == "command":
        check_command(bench, message, fields, codes=1)
    elif kind == "feedback":
        status = fields.pop("status")
        decoder = check_feedback(bench, message, fields, codes=0.01)
        assert (decoder["state"], decoder["error"]) == ((State.ENABLED, 0) if status == 1 else (State.IDLE, status))
    elif kind in ("read", "write"):
        check_access(bench.axis, kind, message, fields)
    elif kind in ("enable", "clear"):
        assert sent_by(bench.axis.enable() if kind == "enable" else bench.axis.clear_errors()) == message
    elif kind in ("disable", "poll"):
        activity = Activity.DISABLE if kind == "disable" else Activity.POLL
        assert message in bench.block("encode").step(commanding(activity=activity))
    else:
        marker, firmware = bench.block("mark_hazards"), bench.firmware()
        marker.step(messages=[message])
        firmware.step(messages=[message])
        assert marker.frames()["hazards"][0] and firmware["forbidden_frames"] == 1
    return True
