import json

import pytest
from rearrange_tools import env_for, follow, moved, on, task, write

from rollhouse.envs.rearrange.env import LangRearrange
from rollhouse.envs.rearrange.tasks import files
from rollhouse.envs.rearrange.world import CATEGORIES
from rollhouse.errors import InputError
from rollhouse.text_files import MAX_FILE_BYTES

GOOD = task(
    moved(on("pear", "tv_stand")), "pear sink", "rubiks_cube sofa", instruction="Pose la poire\u2028près de 电视."
)


def load(path, **options):
    env = LangRearrange(tasks=path, rgb=False, **options)
    return [env.task_record(index) for index in range(len(env.task_splits))]


def line(**changes):
    return json.dumps(GOOD | {"id": "other"} | changes, ensure_ascii=False)


def nested(depth):
    return on("pear", "sofa") if depth == 1 else {"all": [nested(depth - 1)]}


@pytest.mark.parametrize(
    ("layout", "encoding"),
    [
        ("{}\n{}", "utf-8"),
        ("{}\r\n\r\n  \t\r\n {}\r\n", "utf-8-sig"),
        ("\n{}\r{}\r", "utf-8"),
        ("\ufeff{}\n\ufeff{}\n", "utf-8"),
        ("{}\r\n{}\r\n", "utf-16"),
        ("[{}, {}]", "utf-8"),
        ("// mine\n[\n {}, // the first\n {},\n]\n", "utf-8-sig"),
        ("```jsonl\r\n{},\r\n{}\r\n```\r\n", "utf-8"),
    ],
)
def test_files_as_editors_save_them(tmp_path, layout, encoding):
    path = tmp_path / "saved.jsonl"
    path.write_bytes(layout.format(line(id="t0"), line(id="t1")).encode(encoding))
    assert load(path) == load(write(tmp_path, GOOD, GOOD))
    assert load(path)[1]["instruction"] == "Pose la poire près de 电视."


@pytest.mark.parametrize("as_array", [True, False])
def test_indented_tasks_keep_their_text_and_their_line_numbers(tmp_path, as_array):
    def save(*tasks):
        parts = [list(tasks)] if as_array else tasks
        (path := tmp_path / "tasks.json").write_text("\n".join(json.dumps(part, indent=2) for part in parts))
        return path

    first = GOOD | {"instruction": 'See http://a.b, ] or "c,}" at the cafe\u0301 \\', "apartment": "7", "version": "1"}
    (record,) = load(save(first))
    assert (record["instruction"], record["apartment"]) == ('See http://a.b, ] or "c,}" at the café \\', 7)
    second_starts = save(first).read_text().count("\n") + (1 if as_array else 2)
    with pytest.raises(InputError, match=f"line {second_starts}: the id 't' is already used"):
        load(save(first, first))


def test_names_as_people_write_them(tmp_path):
    objects = [{"category": " Pear", "at": "SINK"}, {"category": "Rubik's Cube", "at": "sofa"}]
    loose = GOOD | {"objects": objects, "goal": moved({"on": {"object": "pear", "at": "TV Stand"}}), "open": None}
    assert load(write(tmp_path, loose)) == load(write(tmp_path, GOOD))


def test_optional_fields_survive(tmp_path):
    fields = {"split": "mine", "family": "f", "apartment": 7, "meta": {"by": ["me"]}, "condition": {"open": "fridge"}}
    (record,) = load(write(tmp_path, GOOD | fields | {"told": ["pear"], "open": ["Fridge"]}), split="test")
    assert record.items() >= fields.items()
    assert (record["told"], record["open"]) == ([{"category": "pear", "at": "sink"}], ["fridge"])


def test_a_shipped_split_can_be_written_and_read_back(tmp_path):
    env, path = LangRearrange(split="test", rgb=False), tmp_path / "test.jsonl"
    records = [env.task_record(index) for index in range(1000)]
    path.write_text("\n".join(map(json.dumps, records)))
    assert load(path) == records


EITHER_WAY = {"all": [{"any": [on(name, "sofa"), on(name, "chair")]} for name in CATEGORIES[:30]]}
NINE = task(moved(*(on(name, "sofa") for name in CATEGORIES[:9])), *(f"{name} sink" for name in CATEGORIES[:9]))
BAD_LINES = {
    "not valid JSON at column": '{"id": 1',
    "must be a JSON object": "[1]",
    "appears twice": '{"id": 1, "id": 2}',
    "NaN is not a number": line(meta=float("nan")),
    "too many digits": "9" * 5000,
    "half of a surrogate pair": json.dumps(GOOD | {"instruction": "\ud83c"}),
    "nested too deeply": "[" * 30_000,
    "deeper than the limit of 64 levels": "[" * 65 + "]" * 65,
    "limit is 65,536": line(meta="x" * 70_000),
    "already used on line 1": line(id="t"),
    "version 1, not 2": line(version=2, new_field=1),
    "did you mean 'instruction'": line(instructions="x"),
    'needs "goal"': line(goal=None),
    "must be some text": line(instruction=" "),
    "NUL": line(instruction="a\0"),
    "258 bytes of UTF-8, and the limit is 256": line(instruction="é" * 129),
    "unknown category 'pare'": line(objects=[{"category": "pare", "at": "sink"}]),
    "unknown receptacle 'bed'": line(goal=on("pear", "bed")),
    "unknown door 'sofa'": line(open=["sofa"]),
    '"open" must be a list': line(open="fridge"),
    "unknown goal key 'al'": line(goal={"al": []}),
    "with one key": line(goal={"holding": None, "near": "pear"}),
    '"any" must not be empty': line(goal={"any": []}),
    'from 1, or "all"': line(goal=on("pear", "sofa", 0)),
    "not true": line(goal=on("pear", "sofa", True)),
    '"apartment" must be a whole number from 0': line(apartment=-1),
    '"told" has more of pear on the sofa': line(told=[{"category": "pear", "at": "sofa"}]),
    "65 objects, and the limit is 64": line(objects=[{"category": "cup", "at": "sink"}] * 65),
    "17 objects are on the sink": line(objects=[{"category": "cup", "at": "sink"}] * 17),
    "limit of 16 levels": line(goal=nested(17)),
    "129 facts": line(goal={"any": [on("pear", "sofa")] * 129}),
    "too many ways": line(
        **task(
            EITHER_WAY, *(f"{name} {at}" for name, at in zip(CATEGORIES, ["sink", "fridge"] * 15, strict=False)), id="x"
        )
    ),
    "already true": line(goal=on("pear", "sink")),
    "unreachable: it needs 1 of cup, and the scene has 0": line(goal=on("cup", "sofa")),
    "unreachable: it needs 1000 of pear": line(goal=on("pear", "sofa", 1000)),
    "unreachable: it contradicts itself": line(goal={"all": [{"robot_at": "sofa"}, {"robot_at": "sink"}]}),
    "hand would have to hold 2": line(goal={"all": [{"holding": "pear"}, {"holding": "rubiks_cube"}]}),
    "room for 16 of cup, and the scene has 17": line(
        **task(on("cup", "sofa", "all"), *["cup sink"] * 16, "cup chair", id="x")
    ),
    "unreachable within the limit of 32 steps": line(**NINE | {"id": "x"}),
}


@pytest.mark.parametrize("cause", BAD_LINES)
def test_a_bad_line_gives_its_number_and_the_cause(tmp_path, cause):
    path = tmp_path / "bad.jsonl"
    path.write_bytes(f"{json.dumps(GOOD)}\r\n\r\n{BAD_LINES[cause]}\n".encode())
    with pytest.raises(InputError, match=r"bad\.jsonl, line 3: ") as error:
        load(path)
    assert cause in str(error.value)


def test_files_that_cannot_be_read(tmp_path, monkeypatch):
    path = tmp_path / "bad.jsonl"
    with pytest.raises(InputError, match="No such file"):
        load(path)
    monkeypatch.setattr(files, "MAX_TASKS", 2)
    for content, cause in [
        (b"\n \n", "has no tasks"),
        (b"\n" + line().encode("latin-1", "replace"), "is not UTF-8"),
        (f"[{line()},".encode(), "is it cut short"),
        (f"[{line()}, {line()}]".encode(), "already used on line 1"),
        (b"{}\n" * 3, "line 3: the limit is 2 tasks"),
    ]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=cause):
            load(path)
    with path.open("wb") as sparse:
        sparse.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="limit of 256 MiB"):
        load(path)


def test_tasks_at_the_limits_are_solved(tmp_path):
    eight = NINE | {"goal": moved(*(on(name, "sofa") for name in CATEGORIES[:8]))}
    surfaces = ["sink", "sofa", "chair", "fridge", "tv_stand"]
    full = task(nested(16), *(f"pear {at}" for at in surfaces if at != "sofa" for _ in range(16)))
    assert follow(env_for(tmp_path, eight, full), None).lengths.tolist() == [32, 4]
    with pytest.raises(InputError, match="limit of 31 steps"):
        env_for(tmp_path, eight, require_stop=True)
    assert follow(env_for(tmp_path, NINE, max_episode_steps=36), None).success
