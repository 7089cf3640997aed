import numpy as np
import pytest

import rollhouse
from rollhouse.envs.spatial.spreadsheet import read_columns
from rollhouse.errors import InputError


def read(tmp_path, content, **options):
    (path := tmp_path / "table.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_columns(str(path), ["größe", "y"], **options).tolist()


@pytest.mark.parametrize(
    "content",
    [
        "größe,y\n1234.5,-2\n0.25,1",
        "\ufeffgröße;y\r\n1234,5;-2\r\n0,25;1\r\n",
        'Survey of 2020;;\n;;\nname;größe;y\n"a;\nb";1.234,5;−2\n;;\n\nc;25 %;TRUE\n;;\n',
        'sep=,\n"y" , größe\r-2,"1,234.5"\r1,2.5E-1\r',
        'größe,y\n"1234,5",-2\n"0,25",1',
        "größe\ty\n1 234,5\t-2\ngröße\ty\n,25\t+1".encode("utf-16"),
        "größe;y\n1234,5;-2\n0,25;1".encode("cp1252"),
    ],
)
def test_files_as_spreadsheets_save_them(tmp_path, content):
    assert read(tmp_path, content) == [[1234.5, -2], [0.25, 1]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n\n", "the file is empty"),
        ("Größe,y\n1,2", "did you mean 'Größe'"),
        ("größe,y,y\n1,2,3", "2 columns are named 'y'"),
        ("größe,y\n1,2\n\n3,", "line 4: y is empty"),
        ("größe,y\n#N/A,2", "line 2: größe is '#N/A'"),
        ("größe,y\n1e999,2", "must be a number"),
        ("größe,y\n1,5,2,5", "4 cells, under a header of 2"),
        ("größe;y\n1,5;2\n2.5;3", "one decimal mark throughout"),
        ("größe;y\n1.234;2", "may mean 1.234 or 1234"),
        ('größe,y,z\n1,2,"a\n3,4,b\n5,6,c', "is a quote left open"),
        ("größe,y\n1,2\n3,4\n4,6", "line 4 holds the totals"),
        (b"PK\x03\x04\x14\x00\x81", "is a workbook"),
    ],
)
def test_a_file_that_could_be_misread_is_refused_by_its_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content)


def test_the_decimal_mark_can_be_given(tmp_path):
    assert [read(tmp_path, "größe;y\n1.234;2", decimal=mark)[0][0] for mark in ".,"] == [1.234, 1234]


def test_a_users_table_becomes_an_env(tmp_path, monkeypatch):
    east, north, age, dose, noise = np.random.default_rng(0).normal(size=(5, 80))
    rows = np.column_stack([east, north, age, dose > 0, 3 * (dose > 0) + age + noise / 10])
    lines = ["east;north;age;dose;health", *(";".join(f"{value:.4f}" for value in row) for row in rows)]
    (tmp_path / "towns.csv").write_text("\n".join(lines).replace(".", ","))
    columns = {"treatment": "dose", "outcome": "health", "covariates": ["age"], "coordinates": ["east", "north"]}
    monkeypatch.chdir(tmp_path)
    kwargs = {"table": "towns.csv", **columns}
    study = rollhouse.make("rollhouse/SpatialTreatment-v0", device="cpu", **kwargs).study
    assert study.effect * rows[:, -1].std() == pytest.approx(3, abs=0.2)
    run = rollhouse.train("bc", "rollhouse/SpatialTreatment-v0", env_kwargs=kwargs, steps=1, progress=False)
    assert run.settings["env_kwargs"]["table"] == str(tmp_path / "towns.csv")
