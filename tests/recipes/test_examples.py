"""Each recipe runs once, in a small form, as a user would run it. Its readers and its errors run in this process."""

import csv
import gzip
import json
import random
import re
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from lightning_sharedemb import read_tokens
from tests.support.recipes import EXAMPLES, load

SENTENCE_FILES = ("rt-polarity.neg", "rt-polarity.pos", "plot.tok.gt9.5000", "quote.tok.gt9.5000")


def last_line(output):
    return {name: float(value) for name, value in (item.split("=") for item in output.splitlines()[-1].split())}


def write_sentences(folder, count):
    """The layout and encoding of the original download. One word of each sentence gives its class away."""
    draw = random.Random(0)
    for name, clue in zip(SENTENCE_FILES, ("dull", "superb", "she", "film")):
        path = folder / "rt-polaritydata" / name if name.startswith("rt-") else folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = [f"w{draw.randrange(30)} w{draw.randrange(30)} {clue} \x85 cliché . \n" for _ in range(count)]
        path.write_text("".join(lines), encoding="iso-8859-1")


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_every_recipe_prints_its_usage_for_help(exits, name):
    status, text = exits(name, "--help")
    assert status == 0 and f"usage: {name}.py" in text


def test_demo_beats_the_baseline(launch):
    output = launch("demo", "--epochs", 1)
    accuracy, baseline = map(
        float, re.search(r"accuracy ([\d.]+)%, majority-class baseline ([\d.]+)%", output).groups()
    )
    assert accuracy > baseline + 20
    assert re.search(r"^  socket +\w+(, \w+){5}$", output, re.MULTILINE)


def test_demo_skips_tests_and_installed_packages(tmp_path):
    for name in ("json/decoder.py", "json/tests/a.py", "test/b.py", "site-packages/c/d.py"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text('class A:\n    def f(self):\n        """Return the Answer."""\n')
    assert list(load("demo")["docstrings"](tmp_path)) == [(("return", "the", "answer"), "json")]


def test_sentence_tasks_learn_on_their_own_ranks(launch, tmp_path):
    write_sentences(tmp_path / "data", 300)
    output = launch("sentence_tasks", "--data", tmp_path / "data", "--placement", "--epochs", 4)
    assert re.fullmatch(r"polarity=\d+\.\d subjectivity=\d+\.\d", output.splitlines()[-1])
    assert min(last_line(output).values()) > 90


def test_own_loop_learns_both_tasks_on_one_table(launch, tmp_path):
    write_sentences(tmp_path / "data", 300)
    output = launch("own_loop", "--data", tmp_path / "data", "--epochs", 8, "--save", tmp_path / "both.pt")
    assert min(last_line(output).values()) > 90
    first, second = torch.load(tmp_path / "both.pt", weights_only=True).values()
    assert torch.equal(first["words.weight"], second["words.weight"])


@pytest.mark.parametrize("encoding", ["iso-8859-1", "utf-8", "utf-8-sig"])
def test_sentences_read_alike_in_each_encoding(tmp_path, encoding):
    (path := tmp_path / "sentences").write_bytes("a cliché \x85 again . \r\n\r\nit's fine\n".encode(encoding))
    assert load("sentence_tasks")["read_sentences"](path) == [["a", "clich", "again", "."], ["it's", "fine"]]


def test_a_sentence_of_both_tasks_is_held_out_of_both(tmp_path):
    lines = [f"sentence {n} .\n" for n in range(200)]
    for name, some in zip(SENTENCE_FILES, (lines[:100], lines[100:], lines[::2], lines[::-2])):
        (tmp_path / name).write_text("".join(some))
    first, second = (load("sentence_tasks")["read_task"](tmp_path, task) for task in ("polarity", "subjectivity"))
    for part in ("train", "val", "test"):
        assert sorted(text for text, _ in first[part]) == sorted(text for text, _ in second[part]) != []


def test_sentence_tasks_name_a_missing_file(exits, tmp_path):
    status, text = exits("sentence_tasks", "--data", tmp_path)
    assert status == 2 and "0 files named rt-polarity.neg" in text


def test_formula_layer_keeps_the_ranks_equal(launch):
    output = launch("formula_layer")
    assert last_line(output) == {"noise": 0, "limit": 0, "running_mean": 0}
    assert 6 < float(re.search(r"from 1 to (\d+\.\d+)", output)[1]) < 9


def test_one_device_matches_one_process(launch):
    gaps = last_line(launch("one_device", "--processes", 2, "--steps", 10))
    assert gaps.keys() == {"built_in", "own"} and max(gaps.values()) < 2e-5


def test_two_tower_learns_on_one_table(launch):
    scores = last_line(launch("two_tower", "--data.users", 12_800, "--data.items", 500, "--trainer.max_epochs", 2))
    assert scores["retrieval/recall@10"] > 0.5  # 0.04 by chance
    assert scores["genre/accuracy"] > 0.9


def criteo_lines(count):
    """The third category gives the click away. Every fourth field is missing."""
    draw = random.Random(0)
    for _ in range(count):
        fields = [str(draw.randrange(-1, 99)) for _ in range(13)] + [
            f"{draw.randrange(3 + n**2):08x}" for n in range(26)
        ]
        fields = ["" if draw.random() < 0.25 else field for field in fields]
        fields[15] = f"{(clue := draw.randrange(6)):08x}"
        yield "\t".join([str(clue % 2), *fields])


def test_dlrm_learns_made_up_clicks(launch):
    assert last_line(launch("dlrm", "--samples", 30_000))["auroc"] > 0.65


def test_dlrm_learns_a_criteo_file(launch, tmp_path):
    (path := tmp_path / "day_0.gz").write_bytes(gzip.compress("\n".join(criteo_lines(3001)).encode()))
    assert last_line(launch("dlrm", path, "--batch-size", 64, "--epochs", 2))["auroc"] > 0.95


@pytest.mark.parametrize("saved", ["clean", "by Windows", "by pandas"])
def test_criteo_lines_read_alike_as_people_save_them(tmp_path, saved):
    rows = [["1", "5", "", "-1", *["0"] * 10, "a1", "", *["ff"] * 24], ["0", *["2"] * 13, "b2", "a1", *["ff"] * 23, ""]]
    if saved == "by pandas":
        rows = [[*(field and f"{field}.0" for field in row[:14]), *row[14:]] for row in rows]
        rows.insert(0, ["label", *(f"I{n}" for n in range(13)), *(f"C{n}" for n in range(26))])
    text = "".join("\t".join(row) + ("\r\n\r\n" if saved == "by Windows" else "\n") for row in rows)
    (path := tmp_path / "train.txt").write_bytes(text.encode("utf-8-sig" if saved == "by Windows" else "ascii"))
    labels, counts, ids = load("dlrm")["read_criteo"](str(path))
    assert labels.tolist() == [1, 0] and counts.tolist() == [[5, 0, -1, *[0] * 10], [2] * 13]
    assert ids.tolist() == [[1, 0, *[1] * 24], [2, 1, *[1] * 23, 0]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda line: line[2:], "Line 1 has 39 tab-separated fields"),
        (lambda line: line.replace("\t", ","), "Line 1 has 1 tab-separated"),
        (lambda line: "2" + line[1:], "the click, 0 or 1"),
        (lambda line: line[:2] + "x" + line[2:], "in place of an integer"),
        (lambda line: "0" + line[1:], "both clicks and others"),
        (lambda line: "", "no samples"),
    ],
)
def test_dlrm_refuses_a_bad_file_before_training(exits, tmp_path, change, message):
    (path := tmp_path / "train.txt").write_text("\n".join(map(change, criteo_lines(50))))
    status, text = exits("dlrm", path)
    assert status == 2 and message in text.splitlines()[-1]


def walks(users):
    """Each user walks a ring of 200 items. The test item of every fourth user is one that they have seen."""
    draw = random.Random(0)
    for user in range(users):
        first = draw.randrange(200)
        items = [(first + step) % 200 for step in range(draw.randrange(4, 9) if user else 70)]
        yield from ((user, item) for item in [*items, *items[:1] * (user % 4 == 1)])


def test_next_item_counts_each_user_once_and_ranks_only_unseen_items(launch, tmp_path):
    (path := tmp_path / "walks.txt.gz").write_bytes(
        gzip.compress("".join(f"{u} {i}\n" for u, i in walks(601)).encode())
    )
    scores = last_line(launch("next_item", path, "--batch-size", 32, "--lr", 0.003, "--epochs", 8, "--bits", 8))
    assert scores["hr@10_8_bits"] == scores["hr@10"]
    assert scores["hr@10"] == round(451 / 601, 4) and 0.7 < scores["ndcg@10"] <= scores["hr@10"]


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("", "{user} {item}\n"),
        ("", "  {user} \t  {item} \n\n"),
        ("\ufeffuserId,movieId,rating\r\n", "{user},{item},4.5\r\n"),
        ("customer\tproduct\n", '{user}\tB00 {item}\t"good, cheap\n'),
        (",Item ID,user_id\n", '7,"{item}, blue",{user}\n'),
        ("user;item;rating\n", "{user};{item};4,5\n;;\n"),
        ("", "{user}, {item}\n"),
        ("# user item day\n", "{user} {item} 3\n"),
        ("# item,user\n", "{item},{user}\n"),
        ("#,user,item\n", "1,{user},{item}\n"),
    ],
)
def test_interactions_read_alike_as_people_save_them(tmp_path, header, line):
    pairs = [(user, 10 * user + step) for step in range(4) for user in range(5)] + [(9, 99), (0, 10)]
    text = header + "".join(line.format(user=user, item=item) for user, item in pairs)
    (path := tmp_path / "data.csv").write_bytes(text.encode())
    histories, items = load("next_item")["read_histories"](str(path))
    assert items == 20
    assert [each.tolist() for each in histories] == [[0, 1, 2, 3, 4], *np.arange(4, 20).reshape(4, 4).tolist()]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2\n1 3\n4\n", "Line 3 lacks a user or an item"),
        ("1,2\n1,\n", "Line 2 lacks a user or an item"),
        ("", "No user has three items"),
        ("1 2\n1 3\n1 4\n", "fewer than 10 to rank"),
        ("".join(f"{n // 3} {n}\n" for n in range(30)), "four items or more"),
    ],
)
def test_next_item_refuses_a_bad_file_before_training(exits, tmp_path, text, message):
    (path := tmp_path / "data.txt").write_text(text)
    status, text = exits("next_item", path)
    assert status == 2 and message in text.splitlines()[-1]


def test_daily_learns_made_up_days_and_forgets_old_keys(launch):
    output = launch("daily", "--keep-days", 2)
    users = [int(count) for count in re.findall(r"users=(\d+)", output)]
    assert last_line(output)["recall@10"] > 0.25 and len(users) == 6 and users[-1] < 1.1 * users[2]


@contextmanager
def daily_server(folder):
    """Gives a function that asks it."""
    command = sys.executable, EXAMPLES / "serve_daily.py", folder, "--port", "0"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        url = cache(lambda: server.stdout.readline().split()[-1])
        opener = build_opener(ProxyHandler({}))

        def ask(**query):
            try:
                with opener.open(f"{url()}?{urlencode(query, doseq=True)}", timeout=30) as response:
                    return dict(json.load(response))
            except HTTPError as error:
                return error.code

        try:
            yield ask
        finally:
            server.kill()


def test_daily_goes_on_from_its_folder_and_exports_keys_while_its_server_follows(launch, tmp_path):
    days = [tmp_path / f"day{day}.csv" for day in range(3)]
    for day, path in enumerate(days):
        path.write_text("user_id,item_id\n" + "".join(f"u{n % 7},café {day}/{n % 2}\n" for n in range(80)), "utf-8-sig")
    options, key_of = ("--folder", tmp_path / "model", "--steps-per-day", 4, "--keep-days", 2), load("daily")["key_of"]
    keys = [{str(key_of(f"café {day}/{n}")) for n in (0, 1)} for day in range(3)]
    with daily_server(tmp_path / "model") as ask:
        assert ask(user="u1") == 503
        launch("daily", days[0], *options)
        assert ask() == 400 and ask(user="u1").keys() == keys[0]
        (tmp_path / "cwd").rmdir()
        assert "day0.csv was trained on before" in launch("daily", *days, *options)
        assert ask() == 400  # after which it looks at the folder
        by_name, by_key = ask(user="u1", item=["café 2/0", "unknown"]), ask(user="u1")
    assert by_key.keys() == keys[1] | keys[2] and by_name["café 2/0"] == pytest.approx(by_key[str(key_of("café 2/0"))])
    assert read_tokens(tmp_path / "model" / "items.txt") == sorted(by_key, key=int)
    with (tmp_path / "model" / "logs" / "day_3" / "metrics.csv").open() as file:
        logged = [float(row["tables/items/keys"]) for row in csv.DictReader(file) if row["tables/items/keys"]]
    assert logged == [4, 6, 6, 4]


@pytest.mark.parametrize(
    "text",
    [
        "u1,i1,a;b\n",
        "day,item,user\n3,i1,u1",
        "u1 i1 4.5\r\n\r\n",
        'User ID;Item ID\n"u1";i1;4,5\n',
        "u1\ti1\tgood, cheap",
    ],
)
def test_a_day_reads_alike_as_people_save_it(tmp_path, text):
    (path := tmp_path / "day.txt").write_bytes(text.encode())
    daily = load("daily")
    assert daily["read_day"](path).tolist() == [[daily["key_of"]("u1"), daily["key_of"]("i1")]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a b\nc\nd e\n", "Line 2 lacks a user or an item"),
        ('a\t"b\nc\td\n', "open quote"),
        ('a\t"b\nc\td"\n', "spans several lines"),
        ("a b 4,5\n", "--separator"),
    ],
)
def test_daily_refuses_a_bad_file_before_training(exits, tmp_path, text, message):
    (path := tmp_path / "day.txt").write_text(text)
    status, printed = exits("daily", path)
    assert status == 2 and message in printed.splitlines()[-1]


@pytest.mark.parametrize("new_tokens", [[], ["dull", "superb"]])
def test_hugging_face_models_learn_and_are_saved_with_one_table(launch, tmp_path, new_tokens):
    write_sentences(tmp_path, 200)
    known = ["<end>", *(f"w{n}" for n in range(30)), *([] if new_tokens else ["dull", "superb"])]
    vocabulary = {word: n for n, word in enumerate(known)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(tmp_path / "tiny")
    config = transformers.GPT2Config(
        vocab_size=len(known), n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.set_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")
    files = sorted((tmp_path / "rt-polaritydata").iterdir())
    options = ["--encoding", "latin-1", "--lr", 0.01, "--steps", 80, "--output", tmp_path / "out"]
    options += ["--new-tokens", *new_tokens] if new_tokens else []
    scores = last_line(output := launch("hugging_face", tmp_path / "tiny", *files, *options))
    assert scores["loss"] < scores["loss_before"] - (0.1 if new_tokens else 1) and scores["accuracy"] > 0.9
    assert "Step 80: " in output
    language = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "language")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out" / "classifier")
    assert (
        language.lm_head.weight.equal(classifier.get_input_embeddings().weight) and len(language.lm_head.weight) == 33
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"caf\xe9\n" * 50, "--encoding"), ("a b\n".encode("utf-16-le") * 50, "--encoding"), (b"a\n", "too few lines")],
)
def test_hugging_face_refuses_bad_text_before_it_loads_a_model(exits, tmp_path, content, message):
    (path := tmp_path / "lines.txt").write_bytes(content)
    status, text = exits("hugging_face", tmp_path, path, path, "--output", tmp_path / "out")
    assert status == 2 and message in text.splitlines()[-1]
