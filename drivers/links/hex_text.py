"""Hexadecimal text in a port's buffers, for adapters with a line protocol."""

from twinrig.sdk import Port, emit, incoming_byte

CR, LF = 0x0D, 0x0A
_ZERO, _NINE, _UPPER_A, _LOWER_A, _LOWER_F = b"09Aaf"
LOWER_CASE_BIT = 0x20


def read_hex(port: Port, start: int, digits: int) -> int:
    """Return the number at `start`, or -1 if a character is not a hexadecimal digit."""
    value = 0
    for index in range(start, start + digits):
        character = incoming_byte(port, index)
        if _ZERO <= character <= _NINE:
            value = 16 * value + character - _ZERO
        elif _LOWER_A <= character | LOWER_CASE_BIT <= _LOWER_F:
            value = 16 * value + (character | LOWER_CASE_BIT) - _LOWER_A + 10
        else:
            return -1
    return value


def is_hex(port: Port, start: int, end: int) -> bool:
    index = start
    while index < end and read_hex(port, index, 1) >= 0:
        index += 1
    return index == end


def emit_hex(port: Port, value: int, digits: int) -> None:
    for place in range(digits - 1, -1, -1):
        digit = (value >> (4 * place)) & 0xF
        emit(port, _ZERO + digit if digit < 10 else _UPPER_A + digit - 10)
