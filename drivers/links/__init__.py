"""Links: the CAN and serial ports that carry frames."""
