"""Builders of files and archives of a given size, and short forms of the functions that read them."""

import io
import os
import zipfile

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from twinrig.config import document
from twinrig.models.foreign import fmu_description
from twinrig.release.bundle import archive as archive_module
from twinrig.runner.options import Options, prepare_cases
from twinrig.schema import inheritance, scenario

DBC = 'VERSION ""\nBU_: D\nBO_ 256 Motion: 2 D\n SG_ Speed : 0|16@1- (1,0) [0|0] "rpm" D\n'
SCENARIO = "extends: lossy-link\nname: large\n"


def written(folder, text, name="file"):
    (folder / name).write_text(text)
    return folder / name


def padded(folder, text, size_bytes, name="file"):
    """Write a file and extend it with zeros, which take no disk space."""
    os.truncate(path := written(folder, text, name), size_bytes)
    return path


def read_yaml(folder, text):
    return document.Document.read(written(folder, text))


def load_scenario(folder, text):
    return scenario.load_scenario(written(folder, SCENARIO + text))


def assemble(folder, text):
    return prepare_cases(str(written(folder, SCENARIO + text)), Options())


def listed(key, count, item):
    """Return a YAML key with `count` items, in each of which # is replaced by its index."""
    return f"{key}:\n" + "".join(f"  {item.replace('#', str(number))}\n" for number in range(count))


def first_case(folder, text):
    document = read_yaml(folder, text)
    return next(inheritance.Matrix.take_from(document).cases(document))


def archive_of(folder, declared, copies=0, archive_bytes=0):
    """Write a zip archive. `declared` has each member's content, and the size that the directory states for it."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, (text, size_bytes) in declared.items():
            archive.writestr(name, text)
            archive.getinfo(name).file_size = size_bytes or len(text)
        archive.filelist += archive.filelist[-1:] * copies
    with (folder / "file.zip").open("wb") as file:
        file.seek(max(archive_bytes - content.tell(), 0))
        file.write(content.getvalue())
    return folder / "file.zip"


def unpack(path):
    with path.open("rb") as file:
        archive_module.unpack(file, Ed25519PrivateKey.generate().public_key(), path.parent / "out")


def describe_fmu(folder, description_bytes=0, total_bytes=0, members=2):
    xml = '<fmiModelDescription fmiVersion="2.0" modelName="m" guid="g"><CoSimulation modelIdentifier="m"/>'
    xml += "<ModelVariables/><ModelStructure/></fmiModelDescription>"
    binary = ("", max(total_bytes - len(xml), 0))
    declared = {"modelDescription.xml": (xml, description_bytes), "binaries/linux64/m.so": binary}
    return fmu_description.Description(archive_of(folder, declared, members - 2))
