"""An item is data: a real shell receives exactly its bytes, in every context, and runs nothing else."""

import os
import shutil
import subprocess
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptaskd.errors import UsageError
from ptaskd.execution.command import plain_words
from ptaskd.model.template import MapInput, Template

TRICKY = [
    *rb"""' " \ \\ '\'' ` $ $x ${x} $(intrude) `intrude` ;intrude; &intrude |intrude <(intrude) >made a[$(intrude)]
    ( ) { } {} {1} {#} {a,b} {1..3} , .. * ? [a-z] ] [0]= ~ ~root : # ! !! = x= % %s %b - -n -f 1 2 a . / a.b/c.d
    if in do esac ]] == time intrude ;; $' $" EOF""".split(),
    *(b" ", b"\t", b"\n", b"\r", b"\\\n", b"\nintrude\n", b"\x01", b"\x7f", b"\xc3", b"\xff", b"\x81\\", "é".encode()),
]
any_bytes = st.binary(max_size=6).map(lambda data: data.replace(b"\0", b"\x01"))
items = st.lists(st.sampled_from(TRICKY) | any_bytes, max_size=5).map(b"".join)

# Each word, and its value if @ stands for the item. The variable x is X.
POSIX_WORDS = {
    "{}": "@",
    "{1}": "@",
    "{name}": "@",
    "a{}b": "a@b",
    "{}{}": "@@",
    "'{}'": "@",
    "'a \" $x {} \\'": 'a " $x @ \\',
    '"{}"': "@",
    '"a \' {} \\" {}\\\\"': "a ' @ \" @\\",
    "$x{}": "X@",
    '"$x{}{}"': "X@@",
    "${x}{}": "X@",
    '"${y:-"}"}{}"': "}@",
    "\\${}": "$@",
    '"\\${}"': "$@",
    "'${}'": "$@",
    "\\\\{}": "\\@",
    "\\'{}\\\"": "'@\"",
    "{}#{}": "@#@",
    "$#{}": "0@",
    "{#}{}{%}{}": "7@3@",
    "'{%}{}'": "3@",
    "$((({#} + {%}) << 1)){}": "20@",
    '"`echo \\"a\\"`{}"': "a@",
    "{{}}{}": "{}@",
}
BASH_WORDS = {"$'\\''{}": "'@", '$"a"{}': "a@", "$[1 + 1]{}": "2@", '"${x[0]}{}"': "X@"}

# Each of these has the value of WORD and a dot, which keeps the shell from dropping a last newline.
POSIX_SUBSTITUTIONS = [
    '"$(printf %s. WORD)"',
    '"$( (printf %s. WORD) )"',
    '"$(case a in b) ;; a|c) printf %s. WORD;; esac)"',
    '"$(case a in (a) :;; esac; printf %s. WORD)"',
    '"$(: # it\'s ) "\nprintf %s. WORD)"',
    '"$(: case a in a; printf %s. WORD)"',
]

# Each of these reports the value of WORD.
POSIX_COMMANDS = [
    "report WORD",
    "report \\\n WORD 2>&2",
    "report WORD>/dev/null",
    "report WORD # it's a comment",
    ": | { report WORD; } && :",
    "! (report WORD)",
    'value=WORD; report "$value"',
    'for value in WORD; do report "$value"; done',
    "if :; then report WORD; fi",
    "f() { report WORD; }; f",
    'value=WORD; case "$value"z in WORD) report "matched too much";; WORDz) report "$value";; esac',
    'value=WORD; case WORD in "$value") report "$value"; esac',
    ": <<EOF\nit's\nEOF\n: <<-'END'\n\t\" $(\n\tEND\nreport WORD",
]
BASH_COMMANDS = [
    'values=(a # it\'s\n WORD); report "${values[@]:1}"',
    'values[1 + 1]=WORD; report "${values[2]}"',
    'declare value=WORD; report "$value"',
    'IFS= read -rd "" value < <(printf "%s\\0" WORD); report "$value"',
    'LC_ALL=C IFS= read -rd "" value <<< WORD; report "${value%$\'\\n\'}"',
    'value=WORD; [[ WORD == "$value" && ( "$value" == WORD ) ]] && report "$value"',
    "for ((i = 0; i < 1; i++)) do report WORD; done",
    "((1 < 2)) && function f { report WORD; } && f",
]

# Commands that stand alone, and the words that they report.
NEIGHBOURS = {
    "((1 << 2)) && : <<A <<B\n'\nA\n\"\nB\nreport {}": ["@"],
    "report ~{}/": ["~@/"],
    "report ~/{}": ["/home/@"],
    "report {}~": ["@~"],
    'value={}~; report "$value"': ["@~"],
    "report {a,{}}": ["a", "@"],
    "report {}{a,b}": ["@a", "@b"],
    'report {a,b}"$(printf %s. "{}" {})"': ["a@.@.", "b@.@."],
    "report {x{}y}": ["{x@y}"],
    "report {../a,{}}": ["../a", "@"],
    "report no{}*": ["no@*"],
    "report [{}]z": ["[@]z"],
    "report a[{}]z": ["a[@]z"],
    'value=$${}; report "${value#$$}"': ["@"],
    "[[ z{} =~ ^(y|z{})$ ]] && report {}": ["@"],
    "[[ z{} == @(y|z{}) ]] && report {}": ["@"],
}

DRIVER = r"""
report() { printf '%s\0' "$#" "$@" >&3; }
intrude() { echo "an item ran as code" >&2; }
x=X
exec 3>&1
"""


class Case(NamedTuple):
    command: bytes
    words: list[bytes]


def case(text, values, item):
    command = Template([text.encode()], ["name"]).fill([MapInput(7, (item,))])
    return Case(command, [value.encode().replace(b"@", item) for value in values])


@st.composite
def cases(draw, words, commands):
    def word(depth):
        text = value = ""
        for _ in range(draw(st.integers(1, 2))):
            if depth and draw(st.booleans()):
                inner_text, inner_value = word(depth - 1)
                text += draw(st.sampled_from(POSIX_SUBSTITUTIONS)).replace("WORD", inner_text)
                value += inner_value + "."
            else:
                part = draw(st.sampled_from(list(words)))
                text, value = text + part, value + words[part]
        return text, value

    text, value = word(depth=2)
    return case(draw(st.sampled_from(commands)).replace("WORD", text), [value], draw(items))


def check_in_shell(shell, locale, directory, cases):
    """Runs all cases in one shell. It has no programs, so anything else that it tries to run leaves an error."""
    (directory / "a").touch()  # something for a stray glob to match
    script = DRIVER.encode()
    for each in cases:
        quoted = each.command.replace(b"'", b"'\\''")
        script += b"eval '%b'\nprintf 'end\\0\\0'\n" % quoted
    environment = {"PATH": "/nonexistent", "HOME": "/home", "LC_ALL": locale, "PTASKD_WORKER": "3"}
    (directory / "script").write_bytes(script)
    done = subprocess.run(
        [shutil.which(shell), "script"], cwd=directory, env=environment, stdin=subprocess.DEVNULL, capture_output=True
    )
    output = done.stdout
    for each in cases:
        expected = b"".join(word + b"\0" for word in (b"%d" % len(each.words), *each.words)) + b"end\0\0"
        assert output[: len(expected)] == expected, (each.command, done.stderr)
        output = output[len(expected) :]
    assert (output, done.stderr) == (b"", b"")
    assert sorted(os.listdir(directory)) == ["a", "script"]


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
@settings(max_examples=40)
@given(st.lists(cases(POSIX_WORDS | BASH_WORDS, POSIX_COMMANDS + BASH_COMMANDS), min_size=10, max_size=20))
def test_any_bytes_arrive_through_nested_contexts(tmp_path, locale, cases):
    check_in_shell("bash", locale, tmp_path, cases)


@settings(max_examples=20)
@given(st.lists(cases(POSIX_WORDS, POSIX_COMMANDS), min_size=10, max_size=20))
def test_any_bytes_arrive_in_the_systems_sh(tmp_path, cases):
    check_in_shell("/bin/sh", "C", tmp_path, cases)


def every_context():
    yield from NEIGHBOURS.items()
    for word, value in (POSIX_WORDS | BASH_WORDS).items():
        yield f"report {word}", [value]
    for command in POSIX_COMMANDS + BASH_COMMANDS:
        yield ': "$( ' + command.replace("WORD", "{}") + '\n)"', ["@"]
    for word in ("{}", '"{}"', "'{}'"):
        for command in POSIX_COMMANDS + BASH_COMMANDS:
            yield command.replace("WORD", word), ["@"]
        for substitution in POSIX_SUBSTITUTIONS:
            yield "report " + substitution.replace("WORD", word), ["@."]


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
@settings(max_examples=15)
@given(items)
def test_any_bytes_arrive_in_every_context(tmp_path, locale, item):
    check_in_shell("bash", locale, tmp_path, [case(text, values, item) for text, values in every_context()])


def test_each_tricky_item_arrives_in_every_context(tmp_path):
    cases = [case(text, values, item) for text, values in every_context() for item in (b"", *TRICKY)]
    check_in_shell("bash", "C.UTF-8", tmp_path, cases)


@given(st.lists(st.tuples(items, items), min_size=1, max_size=4))
def test_repeated_words_arrive_one_for_each_item(tmp_path, rows):
    inputs = [MapInput(number, row) for number, row in enumerate(rows, 1)]
    every = [item for row in rows for item in row]
    expected = {
        (b"report {}",): every,
        (b'report "<{}>" z',): [*(b"<%b>" % item for item in every), b"z"],
        (b"report '{2}'={1}",): [second + b"=" + first for first, second in rows],
        (b'report "{1}$(printf %s. {2})"',): [first + second + b"." for first, second in rows],
        (b'report "$(printf %s. {})"',): [b"".join(item + b"." for item in every)],
        (b"report", b"$x", b"", b"'{1}*{%}"): [b"$x", b"", *(b"'%b*3" % first for first, _ in rows)],
    }
    cases = [
        Case(Template(words, [None, None], [b"report"], is_grouped=True).fill(inputs), reported)
        for words, reported in expected.items()
    ]
    check_in_shell("bash", "C.UTF-8", tmp_path, cases)


@pytest.mark.parametrize("text", ["echo hello > {}", 'echo hello 1>"{}"', "echo hello &>>'{}'", "echo hello >{}>&1"])
def test_a_redirection_writes_the_file_that_the_item_names(tmp_path, text):
    names = {item for item in TRICKY if b"/" not in item} - {b".", b".."}
    template = Template([text.encode()], [None])
    script = b"\n".join(template.fill([MapInput(1, (name,))]) for name in names)
    subprocess.run(["bash", "-c", script], cwd=tmp_path, check=True)
    assert {os.fsencode(path.name): path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(names, "hello\n")


@pytest.mark.parametrize("name", ["if", "a=b", "time", "a b", "[[", "#"])
def test_an_item_in_place_of_the_command_is_only_a_programs_name(tmp_path, name):
    (tmp_path / name).symlink_to(shutil.which("echo"))
    command = Template([b"PATH=. {} ran"], [None]).fill([MapInput(1, (name.encode(),))])
    assert subprocess.check_output(["bash", "-c", command], cwd=tmp_path) == b"ran\n"


@given(items)
def test_a_command_that_skips_the_shell_has_the_same_words(item):
    words = plain_words(Template([b"gzip -9 {} x/{}"], [None]).fill([MapInput(1, (item,))]))
    assert words in (None, [b"gzip", b"-9", item, b"x/" + item])


SYNTAX = r"""{} {} {} {} ' " ` \ $ $( ( ) (( )) ${ } { [ ] [[ ]]
$' x= x=( x[ # ; ;; | & < > >& <( <<E E , @(""".split()  # noqa: SIM905
SYNTAX += [" ", " ", "\n", "\\\n", "case a in ", "esac", "report ", "report "]


@settings(max_examples=40)
@given(st.randoms(use_true_random=True))
def test_no_item_runs_from_any_template_that_is_accepted(tmp_path, random):
    payloads = [b"$(intrude)", b"'$(intrude)'", b'"\nintrude\n"', b"\nE\nintrude\n", b"a[$(intrude)]", b"`intrude`"]
    script = b"intrude() { echo ran >&3; }; report() { :; }; exec 3>&1 &>/dev/null\n"
    for _ in range(60):
        try:
            template = Template(["".join(random.choices(SYNTAX, k=random.randint(2, 9))).encode()], [None])
        except UsageError:
            continue
        command = template.fill([MapInput(1, (b";".join(random.sample(payloads, 2)),))])
        script += b"(eval '%b')\n" % command.replace(b"'", b"'\\''")
    command = [shutil.which("bash"), "-c", script + b"echo finished >&3"]
    output = subprocess.check_output(command, cwd=tmp_path, env={"PATH": "/nonexistent"}, stdin=subprocess.DEVNULL)
    assert output == b"finished\n", script
