"""The `fmu` plant: a co-simulation FMU as the mechanics behind a rig's axes."""

from collections.abc import Mapping

from pydantic import Field

from twinrig.config.document import suggest
from twinrig.config.fields import Config, ExistingFile, Identifier, SiUnit
from twinrig.loop.natives import NativeError
from twinrig.models.foreign.fmu import Mapped, StartValues, fmu_spec
from twinrig.models.foreign.fmu_native import FmuNative
from twinrig.sdk.component import BlockSpec
from twinrig.sdk.plant import JOINT_UNITS, Joint, Plant, PlantModel
from twinrig.util.errors import ConfigError


class FmuJoint(Config):
    """The FMU's variables for one joint."""

    torque: str = Field(description="The input that takes the drive's torque, or its force.")
    position: str = Field(description="The output that gives the joint's position.")
    velocity: str = Field(description="The output that gives the joint's velocity.")
    linear: bool = Field(default=False, description="Whether these are in N, m and m/s.")


class FmuSignal(Config):
    """A further output of the FMU."""

    variable: str = Field(description="The FMU's name for it.")
    unit: SiUnit = Field(default="", description="Its SI unit.")


class FmuPlant(Plant):
    """An FMI 2 or FMI 3 co-simulation FMU that takes each joint's torque, and gives its position and velocity."""

    file: ExistingFile = Field(description="The FMU's file, which must have a Linux binary.")
    parameters: StartValues = Field(default={}, description="Start values, by the FMU's variable names.")
    joints: dict[str, FmuJoint] = Field(description="The variables of each joint, by the name that its axis has.")
    signals: dict[Identifier, FmuSignal] = Field(default={}, description="Outputs to record as `plant.NAME`.")

    def model_for(self, joints: Mapping[str, str]) -> PlantModel:
        for axis, name in joints.items():
            if name not in self.joints:
                raise ConfigError(
                    f"drives {name}, which plant.joints lacks. {suggest(name, self.joints)}", "axes", axis
                )
        reads, *motion = (
            {
                f"{port}[{index}]": Mapped(
                    getattr(self.joints[name], port), units[self.joints[name].linear], ("joints", name, port)
                )
                for index, name in enumerate(joints.values())
            }
            for port, units in JOINT_UNITS.items()
        )
        signals = {
            f"sensor_{name}": Mapped(one.variable, one.unit, ("signals", name)) for name, one in self.signals.items()
        }
        spec = fmu_spec(self.file, self.parameters, reads, motion[0] | motion[1] | signals, is_plant=True)
        driven = {axis: Joint(name, self.joints[name].linear) for axis, name in joints.items()}
        return PlantModel(spec, driven, self._first_values(spec), accepts_state=False)

    @staticmethod
    def _first_values(spec: BlockSpec) -> dict[str, float]:
        """Return the FMU's outputs after its initialisation, at which the plant is held until the run starts."""
        assert isinstance(spec.native, FmuNative)
        try:
            return dict(zip(spec.writes, spec.native.initial_outputs(), strict=True))
        except (NativeError, OSError) as error:
            raise ConfigError(f"cannot be used: {error}.", "file") from error
