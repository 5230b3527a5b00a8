"""The recipes that read users and items take the right two columns, or ask which they are."""

from functools import cache

import pytest

from tests.support.recipes import load

recipe = cache(load)
PAIRS = [(f"u{user}", f"p{user}{step}") for step in range(4) for user in range(5)]


def write(folder, header, line, pairs=PAIRS):
    lines = [
        line.format(user=user, item=item, n=n, time=1_700_000_000 + int(item[-1]), day=10 + int(item[-1]))
        for n, (user, item) in enumerate(pairs, 1)
    ]
    (folder / "data.csv").write_text("\n".join([header, *lines]).lstrip("\n"))
    return folder / "data.csv"


def assert_read_right(path, columns=None):
    daily = recipe("daily")
    assert daily["read_day"](path, None, columns).tolist() == [list(map(daily["key_of"], pair)) for pair in PAIRS]
    histories, _ = recipe("next_item")["read_histories"](str(path), columns)
    assert [history.tolist() for history in histories] == [list(range(first, first + 4)) for first in range(0, 20, 4)]


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("timestamp,user_id,product_id", "{time},{user},{item}"),
        ("rating,asin,reviewerID", "5,{item},{user}"),
        ("uid,iid,rating", "{user},{item},5"),
        ("user_id,user_name,customer,item_id", "{user},x,y,{item}"),
        ("thing,user", "{item},{user}"),
        ("item;who", "{item};{user}"),
        ("who,what", "{user},{item}"),
        ("# day user item", "{day} {user} {item}"),
        ("Sales,,\n,,\nday,item,user", "{day},{item},{user}"),
        ('"user" "item"', '"{n}" "{user}" "{item}"'),
        ("item,user", "{item},{user}\nitem,user"),
        ("", "{user},{item},{time}"),
    ],
)
def test_the_user_and_the_item_are_found_in_any_columns(tmp_path, header, line):
    assert_read_right(write(tmp_path, header, line))


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("timestamp,user_id,thing", "{time},{user},{item}"),
        ("shop,who,item", "north,{user},{item}"),
        ("c1,user,c3", "north,{user},{item}"),
        ("where,who,what", "north,{user},{item}"),
        ("customer,client,item", "x,{user},{item}"),
        ("", "{time},{user},{item}"),
        ("", "2024-01-{day}T08:00,{user},{item}"),
        ("", "{day}/01/2024 {user} {item}"),
    ],
)
def test_columns_that_are_in_doubt_must_be_given(tmp_path, header, line):
    path = write(tmp_path, header, line)
    for name, reader in (("daily", "read_day"), ("next_item", "read_histories")):
        with pytest.raises(ValueError, match="--columns"):
            recipe(name)[reader](path)
    assert_read_right(path, [2, 3])


def test_a_second_header_with_other_columns_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Line 3 is a header"):
        recipe("daily")["read_day"](write(tmp_path, "user,item\nu1,p1\nitem,user", "{item},{user}"))


@pytest.mark.parametrize("time", ["{time}", "2024-01-{day} 08:00"])
def test_next_item_orders_a_history_by_its_timestamps(tmp_path, time):
    path = write(tmp_path, "userId,movieId,timestamp", "{user},{item}," + time, PAIRS[::-1])
    pairs = recipe("next_item")["pairs_of"](list(recipe("next_item")["records"](path)), None)
    assert [item for user, item in pairs if user == "u0"] == ["p00", "p01", "p02", "p03"]


@pytest.mark.parametrize("name", ["daily", "next_item"])
def test_the_columns_option_reaches_the_reader_and_is_checked(exits, tmp_path, name):
    path = write(tmp_path, "", "{user},{item}")
    for numbers, message in (((1, 3), "Line 1 lacks a user or an item"), ((0, 1), "two different numbers")):
        status, text = exits(name, path, "--columns", *numbers)
        assert status == 2 and message in text
