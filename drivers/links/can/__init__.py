"""CAN links: SocketCAN, serial adapters and python-can."""
