"""CANopen's numbers in words."""

from twinrig.drivers.cia402.objects import Error, Obj, Status, status_of

_ERRORS = {
    0x1000: "generic error",
    0x2310: "overcurrent",
    0x3210: "bus overvoltage",
    0x3220: "bus undervoltage",
    0x4210: "overtemperature",
    0x4310: "drive overtemperature",
    0x7121: "motor blocked",
    0x7305: "encoder fault",
    0x8100: "communication error, as when SYNC pauses",
    0x8110: "CAN overrun",
    0x8120: "CAN error passive",
    0x8130: "heartbeat lost",
    0x8140: "back from bus-off",
    0x8210: "PDO too short",
    0x8220: "PDO too long",
    0x8240: "wrong SYNC length",
    0x8250: "RPDO timeout",
    0x8400: "velocity control error",
    0x8611: "following error",
}
_ERROR_CLASSES = {2: "current", 3: "voltage", 4: "temperature", 5: "hardware", 6: "software", 8: "monitoring"}
_ABORTS = {
    0x05030000: "the toggle bit did not alternate",
    0x05040000: "the transfer timed out",
    0x05040001: "the command is not known",
    0x06010000: "that access is not supported",
    0x06010001: "the object is write-only",
    0x06010002: "the object is read-only",
    0x06020000: "there is no such object",
    0x06040041: "the object cannot be mapped",
    0x06040042: "the PDO would be too long",
    0x06040043: "it conflicts with another parameter",
    0x06070010: "the length is wrong",
    0x06070012: "the value is too long",
    0x06070013: "the value is too short",
    0x06090011: "there is no such subindex",
    0x06090030: "the value is not allowed",
    0x06090031: "the value is too high",
    0x06090032: "the value is too low",
    0x08000000: "general error",
    0x08000020: "the value cannot be stored",
    0x08000021: "the drive is under local control",
    0x08000022: "the drive's state does not allow it",
}
_MODES = {
    0: "no mode",
    1: "profile position",
    2: "velocity",
    3: "profile velocity",
    4: "profile torque",
    6: "homing",
    7: "interpolated position",
    8: "cyclic position",
    9: "cyclic velocity",
    10: "cyclic torque",
}


def describe_error(code: int) -> str:
    if code & Error.WRONG_MODE:
        return f"wrong mode: {describe_mode(code >> 8 & 0xFF)} was asked, but {describe_mode(code & 0xFF)} is active"
    if code == Error.QUICK_STOPPED:
        return "quick stop, which twinrig did not ask for"
    family = "vendor" if code >> 8 == 0xFF else _ERROR_CLASSES.get(code >> 12, "device")
    return f"{_ERRORS.get(code, f'{family} error')} (0x{code:04X})"


def describe_abort(code: int) -> str:
    return f"{_ABORTS.get(code, 'a reason of its own')} (abort 0x{code:08X})"


def describe_mode(code: int) -> str:
    return f"{_MODES.get(code, 'a vendor mode')} ({code})"


def describe_status(statusword: int) -> str:
    names = {int(status): status.name.lower().replace("_", " ") for status in Status}
    return f"{names.get(status_of(statusword), 'no known state')} (statusword 0x{statusword:04X})"


def describe_object(key: int) -> str:
    number = f"0x{key >> 8:04X}:{key & 0xFF}"
    return f"{Obj(key).name.lower()} ({number})" if key in list(Obj) else number
