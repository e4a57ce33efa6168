import pytest

from foveal.data.io.encodings import Conventions, following
from foveal.data.io.text import read_head, read_text
from foveal.errors import DatasetError


@pytest.fixture
def labels(tmp_path):
    def labels(names, encoding):
        text = "path,label\n" + "".join(f"{i}.png,{name}\n" for i, name in enumerate(names.split("|") * 6))
        (tmp_path / "a.csv").write_bytes(text.encode(encoding))
        return tmp_path / "a.csv", text

    return labels


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", "кошка|собака"),
        ("koi8-r", "кошка|собака"),
        ("shift_jis", "犬|猫"),
        ("gbk", "正常|缺陷"),
        ("big5", "蘋果|香蕉"),
        ("euc_kr", "고양이|개"),
        ("cp1250", "kočka|kůň"),
        ("cp1253", "γάτα|σκύλος"),
        ("cp1254", "köpek|kuş"),
        ("mac_roman", "café|käse"),
    ],
)
def test_an_encoding_is_recognised_from_two_labels(labels, encoding, names):
    path, text = labels(names, encoding)
    with pytest.warns(UserWarning, match="--encoding overrules"):
        assert read_text(path) == read_head(path, 1000) == text


@pytest.mark.parametrize("names", ["°C|µg/m³", "£5|5\xa0€", "niño|perro", "forêt|naïve", "Århus|Tromsø", "“a”|it’s"])
def test_a_few_western_signs_stay_western(labels, names):
    path, text = labels(names, "cp1252")
    assert read_text(path) == text


def test_the_encoding_is_found_after_a_long_start_in_ascii(tmp_path):
    (path := tmp_path / "a").write_bytes(("1,2\n" * 300_000 + "кошка,собака\n").encode("cp1251"))
    with pytest.warns(UserWarning, match="cp1251"):
        assert read_text(path).endswith("собака\n")


def test_damaged_utf8_is_not_taken_for_another_encoding(tmp_path):
    (path := tmp_path / "a").write_bytes("кошка\nсобака\n".encode() + b"caf\xe9\n")
    with pytest.raises(DatasetError, match=r"not text in utf-8 throughout.*--encoding"):
        read_text(path)


def test_a_given_encoding_overrules_all_but_a_byte_order_mark(labels):
    with following(Conventions("gbk")):
        for encoding in ("gbk", "utf-8-sig", "utf-16"):
            path, text = labels("猫", encoding)  # In GBK, it is also the UTF-8 of è.
            assert read_text(path) == text
    with following(Conventions("utf-8")), pytest.raises(DatasetError, match=r"a\.csv is not text in utf-8"):
        read_text(labels("café", "cp1252")[0])


def test_a_models_encoding_replaces_only_the_guess(labels):
    with following(Conventions(expected="cp1250")):
        for encoding in ("cp1250", "utf-8"):
            path, text = labels("č", encoding)
            assert read_text(path) == text
