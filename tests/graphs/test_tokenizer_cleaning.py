"""`do_clean_text`."""

import pytest

from blockloom.graphs.tokenizers.gptsan.cleaning import clean_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("見てhttps://example.org/a?b=1です", "見て<URL>です"),
        ("宛先a.b+c@example.co.jp、@name", "宛先<EMAIL>、<EMAIL>"),
        ("(03)1234-5678へ", "<TEL>へ"),
        ("2021年3月4日(木)に", "<DATE>に"),
        ("2021/2022/x", "202<DATE>/x"),
        ("1億2万3,000円(税込)と5ドル", "<PRICE>と<PRICE>"),
        ("1万2億3円", "1万<PRICE>"),
        ("1,00円", "1,<PRICE>"),
        ("５円", "５<PRICE>"),
        ("┌─<BLOCK>▀┐a│", "<BLOCK>a<BLOCK>"),
    ],
)
def test_each_rule(text, expected):
    assert clean_text(text) == expected


# Rescanning from every position would take hours on these, so finishing is the check.
@pytest.mark.parametrize("unit", ["a", "a.", "<", ",", ",111", "1５", "1億", "千", "2023/", "─", "<BLOCK>"])
@pytest.mark.parametrize("end", ["", "円", "@"])
def test_long_runs(unit, end):
    assert clean_text(unit * (100_000 // len(unit)) + end)
