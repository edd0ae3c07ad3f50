"""What the serial bus servos share: each has a control table, which the host reads and writes on a half-duplex bus."""
