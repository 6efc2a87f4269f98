"""Names are matched to known paths by their ends."""

import random
import unicodedata

import pytest

from cst_d2.datasets.path_index import PathIndex


def shared_steps(first, second):
    count = 0
    while count < min(len(first), len(second)) and first[-1 - count] == second[-1 - count]:
        count += 1
    return count


@pytest.mark.parametrize("seed", range(5))
def test_the_closest_paths_are_those_of_a_plain_search(seed):
    rng = random.Random(seed)
    known, names = ([rng.choices("abc", k=rng.randint(1, 4)) for _ in range(count)] for count in (12, 60))
    index = PathIndex("/".join(path) for path in known)
    for name in names:
        lengths = [shared_steps(name, path) for path in known]
        longest = [position for position, length in enumerate(lengths) if length == max(lengths) > 0]
        whole = [position for position in longest if len(known[position]) == max(lengths)]
        nested = bool(whole) or max(lengths) == len(name)
        assert index.closest("\\".join(name).upper()) == (whole or longest, max(lengths), nested)


def test_spelling_counts_only_where_it_tells_two_files_apart():
    index = PathIndex(["x/été.jpg", "x/A.jpg", "x/a.jpg", "x/a.png"], any_suffix=True)
    assert index.find(unicodedata.normalize("NFD", "C:\\X\\ÉTÉ.PNG")) == [0]
    assert (index.find("A.jpg"), index.find("a.png"), index.find("a")) == ([1], [3], [1, 2, 3])


def test_a_namesake_does_not_replace_a_missing_file():
    index = PathIndex(["day1/images/1.jpg", "day2/images/2.jpg", "train/3.jpg", "val/4.jpg", "train/4.jpg"])
    assert index.find("elsewhere/images/1.jpg") == [0]
    assert index.find("day2/images/1.jpg") == index.find("test/3.jpg") == []
    assert index.find("Validation/4.jpg") == index.find("4.jpg", likely_split="val") == [3]
    assert index.find("3.jpg", likely_split="val") == [2]
