import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from reglab.errors import Refusal
from reglab.search.tuning.ranges import Range, Span, parse_range

parse = OverridesParser.create().parse_override


@pytest.mark.parametrize(
    ("text", "choices", "span"),
    [
        ("0..0.5", (), Span(0, 0.5)),
        ("-1...5", (), Span(-1, 0.5)),
        ("1e-4..1e-1:log", (), Span(0.0001, 0.1, log=True)),
        ("0,1e-6..1e-2:log", ("0",), Span(1e-6, 0.01, log=True)),
        ("null,3..20", ("null",), Span(3, 20)),
        ("interval(0,0.5)", (), Span(0, 0.5)),
        ("tag(log,interval(1e-3,1))", (), Span(0.001, 1, log=True)),
        ("sgd,adam", ("sgd", "adam"), None),
        ("choice([64],[32,32],[])", ("[64]", "[32,32]", "[]"), None),
        ("range(2,8,2)", ("2", "4", "6"), None),
        ("128,32,64,32", ("32", "64", "128"), None),
    ],
)
def test_range_is_parsed(text, choices, span):
    assert parse_range(parse, f"x={text}") == Range("x", choices, span)


@pytest.mark.parametrize("line", ["x=0.5", "x=[1,2]", "x=../data", "x=1/../2", "x='1..2'", "~x"])
def test_single_value_is_not_a_range(line):
    assert parse_range(parse, line) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.5..0.1", "less than its upper bound"),
        ("interval(1,1)", "less than its upper bound"),
        ("0..1:log", "must start above 0"),
        ("tag(log,interval(0,1))", "must start above 0"),
        ("0..1e999", "finite"),
        ("0.1..1:lg", "write LOW..HIGH"),
        ("1e-3..", "write LOW..HIGH"),
        ("0..1,2..3", "one LOW..HIGH at most"),
        ("3,3", "one value only"),
    ],
)
def test_invalid_range_is_rejected(text, message):
    with pytest.raises(Refusal, match=message):
        parse_range(parse, f"x={text}")


def test_points_are_evenly_spaced_on_span_scale():
    assert Span(0, 0.6).get_points(4) == ["0", "0.2", "0.4", "0.6"]
    assert Span(16, 256, log=True, is_integer=True).get_points(5) == [
        "16",
        "32",
        "64",
        "128",
        "256",
    ]
    assert Span(1, 3, is_integer=True).get_points(9) == ["1", "2", "3"]
    assert Range("l2", ("0",), Span(1e-4, 0.01, True)).get_points(3) == [
        "0",
        "0.0001",
        "0.001",
        "0.01",
    ]


@given(st.floats(1e-9, 10), st.floats(1e-6, 1e3), st.floats(0, 1), st.booleans())
def test_rounded_value_stays_within_span_and_close_to_input(low, width, fraction, log):
    span, value = Span(low, low + width, log), low + fraction * width
    rounded = parse(f"x={span.format_value(value)}").value()
    assert span.low <= rounded <= span.high
    assert abs(rounded - value) <= 0.006 * (min(width, value) if log else width)


def test_boundary_is_detected_on_span_scale_except_at_zero():
    log_span, linear_span = Span(1e-4, 1, log=True), Span(0, 0.5)
    assert [log_span.is_near_boundary(x) for x in (1.2e-4, 1e-3, 0.3, 0.8)] == [
        True,
        False,
        False,
        True,
    ]
    assert [linear_span.is_near_boundary(x) for x in (0, 0.3, 0.49)] == [False, False, True]
