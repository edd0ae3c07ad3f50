"""An external node on a CAN bus. It decodes with cantools, and computes checksums independently of twinrig."""

import itertools

import cantools

from support.lab import ROOT
from support.roles import Controller

DBC_RIG = "emulated-dbc"
DRIVE_DBC = ROOT / "rigs" / "example-drive.dbc"
J1850 = {"signal": "Crc", "kind": "crc8", "polynomial": "0x1D", "start": "0xFF", "final_xor": "0xFF"}
VEHICLE_DBC = """VERSION ""
BU_: Battery Body Ecu
BO_ 1024 Pack: 8 Battery
 SG_ Voltage : 0|16@1+ (0.01,0) [0|100] "V" Ecu
 SG_ Temperature : 16|8@1+ (1,-40) [-40|215] "degC" Ecu
 SG_ State : 24|2@1+ (1,0) [0|3] "" Ecu
 SG_ Charge : 32|8@1+ (0.5,0) [0|100] "%" Ecu
 SG_ Alive : 48|4@1+ (1,0) [0|14] "" Ecu
 SG_ Crc : 56|8@1+ (1,0) [0|255] "" Ecu
BO_ 1025 Cells: 3 Battery
 SG_ Cell M : 0|8@1+ (1,0) [0|1] "" Ecu
 SG_ First m0 : 8|16@1+ (0.001,0) [0|5] "V" Ecu
 SG_ Second m1 : 8|16@1+ (0.001,0) [0|5] "V" Ecu
BO_ 1040 Speeds: 4 Body
 SG_ Wheel : 7|16@0- (0.1,0) [0|0] "rpm" Ecu
 SG_ Pedal : 23|16@0+ (1,0) [0|0] "" Ecu
BO_ 1280 Request: 3 Ecu
 SG_ Lamp : 0|8@1+ (1,0) [0|255] "" Body
 SG_ Alive : 8|4@1+ (1,0) [0|15] "" Body
 SG_ Crc : 16|8@1+ (1,0) [0|255] "" Body
BA_DEF_ BO_ "GenMsgCycleTime" INT 0 65535;
BA_DEF_DEF_ "GenMsgCycleTime" 0;
BA_ "GenMsgCycleTime" BO_ 1024 10;
BA_ "GenMsgCycleTime" BO_ 1025 50;
VAL_ 1024 State 0 "Open" 1 "Closed" 2 "Fault" ;
"""
VEHICLE = {"file": "vehicle.dbc", "counter": "Alive", "checksum": J1850}


def crc8(data, polynomial=0x1D, start=0xFF, final_xor=0xFF):
    """Compute a CRC-8 by polynomial long division."""
    remainder = int.from_bytes(data) << 8 ^ start << 8 * len(data)
    while remainder.bit_length() > 8:
        remainder ^= (0x100 | polynomial) << remainder.bit_length() - 9
    return remainder ^ final_xor


def has_valid_crc(data):
    return crc8(data[:-1]) == data[-1]


class Listener(Controller):
    """A controller that commands an ODrive or the example drive every 10 ms, and timestamps received frames."""

    def __init__(self, lab, changes, rig="emulated-odrive", dbc=None, **scenario):
        lab.write("vehicle.dbc", VEHICLE_DBC)
        super().__init__(lab, changes, rig, **{"duration": "0.6 s"} | scenario)
        self._is_dbc, self._counts, self.times = rig == DBC_RIG, itertools.count(), []
        self.database = cantools.database.load_file(dbc or DRIVE_DBC, strict=False)
        self.database.add_dbc_string(VEHICLE_DBC)

    def send_message(self, name, **signals):
        message = self.database.get_message_by_name(name)
        data = message.encode(dict.fromkeys((signal.name for signal in message.signals), 0) | signals)
        self.send(message.frame_id, data[:-1] + bytes([crc8(data[:-1])]))

    def _command(self, count, speed_rpm):
        if self._is_dbc:
            self.send_message("Setpoints", Velocity=speed_rpm, Counter=count % 16)
            self.send_message(
                "Control", Enable=int(count > 0), Mode=2, CurrentLimit=9, VelocityLimit=500, Counter=count % 16
            )
        else:
            if not count:
                self.enable()
            self.send_command(0x0D, "ff", speed_rpm / 60, 0)

    def finish(self, speed_rpm=120, also=None):
        session = self.live.session
        while session.is_running:
            count = next(self._counts)
            self._command(count, speed_rpm)
            if also:
                also(count)
            for _ in range(5):
                session.advance(until_s=session.time_s + session.period_s)
                self.listen()
                self.times += [session.time_s] * (len(self.received) - len(self.times))
        return self.live.wait()

    def frames(self, name, start_s=0.01, end_s=9.0):
        """Return the time, bytes and signals of each frame of that message in the interval."""
        message = self.database.get_message_by_name(name)
        return [
            (time_s, data, message.decode(data))
            for time_s, (frame_id, data) in zip(self.times, self.received, strict=True)
            if frame_id == message.frame_id and start_s <= time_s < end_s
        ]

    def values(self, name, *span):
        message, signal = name.split(".")
        return [signals[signal] for _, _, signals in self.frames(message, *span) if signal in signals]
