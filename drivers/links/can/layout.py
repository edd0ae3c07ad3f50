"""The layout of Linux's `can_frame` and `canfd_frame`. No imports, since the bridge process uses it too."""

CLASSIC_BYTES, FD_BYTES, HEADER_BYTES = 16, 72, 8
EXTENDED_BIT, REMOTE_BIT, ERROR_BIT = 1 << 31, 1 << 30, 1 << 29
BUS_OFF_CLASS = 0x40
SWITCH_BIT = 0x01

# The bridge reports errors in an error record of a class that the kernel does not use.
# Its data are four 16-bit counts, in this order.
NOTICE_WORD = ERROR_BIT | 1 << 28
UNSENT, GARBLED, ERROR_FRAMES, BUS_OFF = range(4)
# A notice with this word has a single count: the frames that the bridge dropped because the socket was full.
OVERFLOW_WORD = ERROR_BIT | 1 << 27

# In this byte, which the kernel leaves at 0, the bridge puts how long a frame waited in the library's queue.
WAIT_BYTE, WAIT_STEP_NS, MAX_WAIT_STEPS = 6, 4_000_000, 255
