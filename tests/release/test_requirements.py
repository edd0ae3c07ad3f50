import pytest

from twinrig.release.requirements import Requirement, read_requirements
from twinrig.util.errors import FileError

WANTED = [Requirement("DRV-1", "Stops, and stays so", 2), Requirement("007", "Größe < 3", None)]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('id,text,hardware_runs\nDRV-1,"Stops, and stays so",2\n007,Größe < 3,\n', "utf-8"),
        (
            "sep=;\r\nDrive;;\r\n;;\r\nID;Text;Hardware runs\r\nDRV-1;Stops, and stays so;2,0\r\n007;Größe < 3\r\n",
            "utf-8-sig",
        ),
        (
            "Owner\tRuns\tDescription\tReq. ID\nlab\t2\tStops, and stays so\tDRV-1\n\nlab\t\tGröße < 3\t 007 \n",
            "utf-16",
        ),
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    (tmp_path / "r.csv").write_bytes(text.encode(encoding))
    assert read_requirements(tmp_path / "r.csv") == WANTED


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("name,text\nA,b\n", "r.csv:1: has no column `id`"),
        ("id,text\n", "no requirement under it"),
        ('id,text\nA,"two\nlines"\nA,c\n', r"r.csv:4: the id A is given twice \(first on line 2\)"),
        ("id,text\nA,b\n,c\n", "r.csv:3: has no id"),
        ("id,text\nA,b,c\n", "r.csv:2: has more cells"),
        ('id,text\nA,"open\nB,swallowed\n', "r.csv:2: has a quote"),
        ("id,runs\nA,0\n", "r.csv:2: hardware_runs is 0"),
        ("id,runs\nA,1.000\n", "r.csv:2: hardware_runs is 1.000"),
        ("id,bench runs\nA,3\n", "call it hardware_runs"),
    ],
)
def test_a_list_that_could_lose_a_requirement_is_refused(tmp_path, text, words):
    (tmp_path / "r.csv").write_text(text)
    with pytest.raises(FileError, match=words):
        read_requirements(tmp_path / "r.csv")


def test_a_requirement_above_the_header_is_not_skipped_as_a_title(lab):
    table = "id,text\nDRV-1,Holds its speed\n"
    assert len(read_requirements(lab.write("titled.csv", f"Drive requirements,revision 2\n{table}"))) == 1
    with pytest.raises(FileError, match=r"pasted.csv:1: .*DRV-20"):
        read_requirements(lab.write("pasted.csv", f"DRV-20,Stops\n{table}"))
