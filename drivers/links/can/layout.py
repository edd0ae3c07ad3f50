"""The layout of Linux's `can_frame` and `canfd_frame`. It imports nothing, since the bridge's process needs it too."""

CLASSIC_BYTES, FD_BYTES, HEADER_BYTES = 16, 72, 8
EXTENDED_BIT, REMOTE_BIT, ERROR_BIT = 1 << 31, 1 << 30, 1 << 29
BUS_OFF_CLASS = 0x40
SWITCH_BIT = 0x01

# The bridge reports trouble in an error record of a class that the kernel does not use.
# Its data are four 16-bit counts, in this order.
NOTICE_WORD = ERROR_BIT | 1 << 28
UNSENT, GARBLED, ERROR_FRAMES, BUS_OFF = range(4)
# A notice with this word instead has one count: of frames that the bridge dropped, because the socket was full.
OVERFLOW_WORD = ERROR_BIT | 1 << 27

# The bridge puts how long a frame waited in its library's queue into this byte, which the kernel leaves at 0.
WAIT_BYTE, WAIT_STEP_NS, MAX_WAIT_STEPS = 6, 4_000_000, 255
