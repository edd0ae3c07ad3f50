"""Checks the RobStride driver and emulator against the bytes of the vendor's SDK."""

from support.impedance import AxisBench, check_access, check_command, check_feedback, commanding, sent_by
from twinrig.sdk import Activity, Flag, Message, State


def check(vector):
    bench, kind, fields = AxisBench(vector["dialect"]), vector["message"], vector["fields"]
    message = Message(vector["id"], bytes.fromhex(vector["data"]), Flag.EXTENDED)
    if kind == "command":
        check_command(bench, message, fields, codes=2)
    elif kind == "feedback":
        assert check_feedback(bench, message, fields, codes=2)["state"] == State.ENABLED
    elif kind in ("read", "write"):
        check_access(bench.axis, kind, message, fields)
    elif kind == "enable":
        assert sent_by(bench.axis.enable()) == message
    elif kind == "disable":
        assert message in bench.block("encode").step(commanding(activity=Activity.DISABLE))
    else:
        decoder = bench.block("decode_feedback")
        decoder.step(messages=[message])
        assert decoder["bus_voltage"] == fields["bus_voltage"]
    return True
