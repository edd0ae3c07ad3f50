"""The `dbc` driver: a mapped drive whose messages are in a DBC file, and whose mapping is in the rig."""

from twinrig.drivers.dbc.config import DbcDeviceConfig
from twinrig.sdk import MappedDriver
from twinrig.sdk.mapped.keys import DriveMapping
from twinrig.sdk.messages.catalogue import Catalogue


class Dbc(MappedDriver, DriveMapping, DbcDeviceConfig):
    """Any CAN drive, described by its DBC file."""

    def describe(self) -> tuple[Catalogue, DriveMapping]:
        return self.read_catalogue(), self
