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
        "GRÖSSE,Y\nm,(kg)\n１２３４.５,(2)\n0.25,1\nSource: a census,",
        "gro\u0308ße;y;名\n1234,5;2-;国\n0,25;1;甫",
        "name,größe,y\na,1234.5,-2\nb,0.25,1\nTotal,1234.75,\nAverage:,617.4,-0.5",
    ],
)
def test_files_as_spreadsheets_save_them(tmp_path, content):
    assert read(tmp_path, content) == [[1234.5, -2], [0.25, 1]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n\n", "the file is empty"),
        ("große,y\n1,2", "did you mean 'große'"),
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


SITES = np.random.default_rng(0).normal(50, 20, (12, 2)).round(2)


def table(*rows):
    return "\n".join(["name,größe,y", *(f"{name},{a:.2f},{b:.2f}" for name, (a, b) in rows)])


def named(sites):
    return [(f"site {a}", (a, b)) for a, b in sites]


def with_summaries(sites):
    return [*named(sites), ("Subtotal", sites.sum(0)), ("Average", sites.mean(0))]


@pytest.mark.parametrize(
    "rows",
    [
        [*named(SITES), ("Total", [SITES[:, 0].sum(), SITES[:, 1].mean()])],
        [*named(SITES), ("Mittelwert", SITES.mean(0)), ("MAX", SITES.max(0)), ("Std. dev.", SITES.std(0, ddof=1))],
        [("Total", site) for site in SITES],
        [("Total", SITES.sum(0)), *named(SITES)],
        [*with_summaries(SITES[:5]), *with_summaries(SITES[5:]), ("Grand total (12 sites)", SITES.sum(0))],
        [*zip(["Average", "Good", "Mean Creek", "Average"] * 3, SITES, strict=True), ("Total", SITES.sum(0))],
    ],
)
def test_summaries_are_left_out_and_sites_are_not(tmp_path, rows):
    assert read(tmp_path, table(*rows)) == SITES.tolist()


@pytest.mark.parametrize(
    ("last", "cause"), [(("Average", [1, 2]), "is labelled 'Average'"), (("Keskiarvo", SITES.mean(0)), "holds the")]
)
def test_a_row_that_may_be_a_site_or_a_summary_is_refused(tmp_path, last, cause):
    with pytest.raises(InputError, match=f"line 14 {cause}"):
        read(tmp_path, table(*named(SITES), last))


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
