"""GBNF, against the languages of its grammars as they are worked out by brute force."""

import random
from itertools import product

import pytest

from playhead.frontend.text.gbnf import gbnf_to_lark
from tests.support.schemas import accepts, lark_matcher

LETTERS, LONGEST, RULES = "abé", 4, ["root", "x", "y"]
TEXTS = ["".join(each) for n in range(LONGEST + 1) for each in product(LETTERS, repeat=n)]


def joined(heads, tails):
    return {head + tail for head in heads for tail in tails if len(head + tail) <= LONGEST}


def random_expression(chance, depth):
    """Its GBNF, and a function from the languages of the rules to its own."""
    kind = chance.randrange(7 if depth else 3)
    if kind == 0:
        text = "".join(chance.choices(LETTERS, k=chance.randint(1, 3)))
        return f'"{text}"', lambda known: {text}
    if kind == 1:
        letter = chance.choice(LETTERS)
        return f"[^{letter}]", lambda known: set(LETTERS) - {letter}
    if kind == 2:
        name = chance.choice(RULES)
        return name, lambda known: known[name]
    (a, first), (b, second) = (random_expression(chance, depth - 1) for _ in "ab")
    if kind == 3:
        return f"({a} | {b})", lambda known: first(known) | second(known)
    if kind == 4:
        sign, counts = chance.choice([("*", range(5)), ("+", range(1, 5)), ("{0,2}", range(3))])

        def repeated(known):
            powers = [{""}]
            for _ in range(LONGEST):
                powers.append(joined(powers[-1], first(known)))
            return set().union(*(powers[count] for count in counts))

        return f"({a}){sign}", repeated
    return f"{a} {b}", lambda known: joined(first(known), second(known))


def test_random_grammars_keep_their_languages():
    for seed in range(40):
        chance = random.Random(seed)
        rules = {name: random_expression(chance, 3) for name in RULES}
        source = "".join(f'{name} ::= {text} | "b"\n' for name, (text, _) in rules.items())
        known, earlier = dict.fromkeys(RULES, frozenset()), None
        while known != earlier:
            earlier = known
            known = {name: texts(earlier) | {"b"} for name, (_, texts) in rules.items()}
        matcher = lark_matcher(gbnf_to_lark(source))
        assert {text for text in TEXTS if accepts(matcher, text)} == known["root"], source


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ('root ::= w "s"\nw ::= [a-z]+', "cats", "cat"),
        ('root ::= w "s" | "(" root ")"\nw ::= [a-z]+', "(cats)", "(cat)"),
        (r'root ::= "\u00e8\u0041B\[" [\u0391-\u03a9] [a\-c]', "èAB[Ω-", "èAB[Ωb"),
        ('root ::= [a-z]+ | "(" root root ")"', "(ab)", "(a)"),
        ('root ::= [a-z]+ | "(" root{2} ")"', "(ab)", "(a)"),
        ("root ::= . [/^-]", "\n^", "\n\n"),
    ],
)
def test_what_llguidances_own_reading_loses(source, good, bad):
    matcher = lark_matcher(gbnf_to_lark(source))
    assert (accepts(matcher, good), accepts(matcher, bad)) == (True, False)


@pytest.mark.parametrize(
    "body", ["(text | root)*", '(text | root) body | ""', '(text " "* | root)*']
)
def test_text_that_may_follow_itself_is_not_read_by_the_character(body):
    lark = gbnf_to_lark(f'root ::= "<" body ">"\nbody ::= {body}\ntext ::= [^<>]+')
    assert "\nRUN" in lark
    assert [accepts(lark_matcher(lark), text) for text in ("<a b<c>d >", "<a<b>")] == [True, False]


def test_a_string_stays_one_lexeme_where_that_loses_nothing():
    source = r"""
        root ::= "{" ws "\"name\":" ws value ws "}"
        value ::= string | "[" ws (value ("," ws value)*)? "]" ws
        string ::= "\"" ([^"\\] | "\\" .)* "\"" ws
        ws ::= [ \n]*
    """
    matcher = lark_matcher(lark := gbnf_to_lark(source))
    assert accepts(matcher, '{ "name": ["a\\"" , []] }')
    repeats = [line for line in lark.splitlines() if line.endswith("{0,}")]
    character = next(line for line in lark.splitlines() if "[^" in line).partition(":")[0]
    either = next(line for line in lark.splitlines() if f": {character} |" in line).partition(":")[
        0
    ]
    assert [line[0] for line in repeats if f": {either}{{" in line] == ["T"]
