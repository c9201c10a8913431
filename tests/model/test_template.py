import os
import re
import shlex

import pytest

from ptaskd.errors import UsageError
from ptaskd.execution.command import plain_words
from ptaskd.model.shell_scanner import MAX_NESTING
from ptaskd.model.task import Kind, decode_command
from ptaskd.model.template import MapInput, Template


def template(words, names=(None,), **options):
    return Template([os.fsencode(word) for word in ([words] if isinstance(words, str) else words)], names, **options)


def inputs(*rows):
    values = [(row,) if isinstance(row, str) else row for row in rows]
    return [MapInput(number, tuple(map(os.fsencode, row))) for number, row in enumerate(values, 1)]


def filled(words, *rows, **options):
    made = template(words, **options)
    return decode_command(made.kind, made.fill(inputs(*rows)))


def refusal(words, **options):
    with pytest.raises(UsageError) as raised:
        template(words, **options)
    return str(raised.value)


@pytest.mark.parametrize("key", ["", "1", "file", "FILE"])
def test_modifiers_apply_to_every_kind_of_placeholder(key):
    words = ["x", *(f"{{{key}{modifier}}}" for modifier in ("", ".", "/", "//", "/."))]
    assert filled(words, "d/a.b.c", names=["file"]) == ["x", "d/a.b.c", "d/a.b", "a.b.c", "d", "a.b"]


def test_a_name_may_have_spaces_dots_and_accents():
    names = ["sample id", "a.b", "é"]
    assert filled(["x", "{Sample ID}", "{a.b.}", "{É}"], ("1", "f.gz", "3"), names=names) == ["x", "1", "f", "3"]


def test_an_item_that_looks_like_a_placeholder_is_not_filled_again():
    assert filled(["x", "{1}", "100%{2}"], ("{2}%b", "{1}"), names=[None, None]) == ["x", "{2}%b", "100%{1}"]


@pytest.mark.parametrize("text", ["{}", "{1}", "{9}", "{0}", "{/.}", "{#}", "{%}", "{seed}", "{seed/}", "{sed}"])
def test_doubled_braces_give_the_text_and_items_are_still_appended(text):
    assert filled(["x", "{" + text + "}"], "a", names=["seed"]) == ["x", text, "a"]


@pytest.mark.parametrize(
    "text", ["${HOME}", "${1}", "${#}", "${seed}", "{a,b}", "{1..3}", "'{print $1}'", "{{.Id}}", "{{other}}", "{x}"]
)
def test_other_braces_stay(text):
    assert filled(f"echo {text} {{}}", "a", names=["seed"]) == f"echo {text} a"
    assert filled(["echo", text], "a", names=["seed"]) == ["echo", text, "a"]


def test_a_placeholder_may_stand_inside_other_braces():
    assert filled(["x", '{"n":{1}}'], "5") == ["x", '{"n":5}']


@pytest.mark.parametrize("text", ["{2}", "{0}", "{3/.}"])
def test_a_number_beyond_the_sources_is_refused_naming_the_escape(text):
    assert "{" + text + "}" in refusal(f"grep '[a-z]{text}' {{}}")


@pytest.mark.parametrize(
    ("typo", "meant"),
    [("{smaple}", "{sample}"), ("{samples/.}", "{sample/.}"), ("{rl}", "{lr}"), ("{l}", "{lr}"), ("{r3}", "{r1}")],
)
def test_a_typo_of_a_name_is_refused(typo, meant):
    assert f"write {meant} if you meant that, or {{{typo}}}" in refusal(["x", typo], names=["sample", "lr", "r1"])


def test_an_ordinary_name_stays_unquoted_and_needs_no_shell():
    command = filled("gzip -9 {} --to=out/{/.}", "a/b-1.log")
    assert plain_words(command.encode()) == [b"gzip", b"-9", b"a/b-1.log", b"--to=out/b-1"]
    assert filled('cat {} | tee "{.} 2" > {/}.gz', "a/b.c") == 'cat a/b.c | tee "a/b 2" > b.c.gz'


def test_an_empty_item_stays_a_word():
    assert filled("x {} y", "") == "x '' y"
    assert filled(["x", "{2}", "y"], ("a", ""), names=None) == ["x", "", "y"]


@pytest.mark.parametrize("operator", ["|", ">", ">>", "<", "&&", "||", ";", "&", "2>", "2>&1", "2>/dev/null"])
def test_a_lone_operator_among_words_is_refused_showing_both_quoted_forms(operator):
    message = refusal(["grep", "a b", "{}", operator, "x"])
    assert f"""'grep "a b" {{}} {operator} x'""" in message
    assert f"""'grep "a b" {{}} "{operator}" x'""" in message


def test_the_quoted_form_keeps_the_words():
    words = ["awk", '{print "it\'s"}', "a\\b", "{}", "|", "wc"]
    shown = re.search("one word: (.*), or if", refusal(words))[1]
    assert shlex.split(shlex.split(shown)[0]) == words


def test_the_semicolon_of_find_is_an_argument():
    assert filled(["find", "{}", "-exec", "rm", "{{}}", ";"], "d") == ["find", "d", "-exec", "rm", "{}", ";"]


def test_a_command_line_as_the_first_of_several_words_is_refused():
    assert "write 'wc -l {}'" in refusal(["wc -l", "{}"])
    assert filled(["./my tool", "{}"], "a") == ["./my tool", "a"]


def test_an_assignment_before_several_words_is_refused():
    assert "'GPU={%} train {}'" in refusal(["GPU={%}", "train", "{}"])


@pytest.mark.parametrize(
    "text", ["wc -l", "A=1 wc", "wc 2>/dev/null", "grep 'a|b;'", "time wc", "wc $(a | b)", "sh -c 'echo \"$1\"' _"]
)
def test_items_are_appended_to_a_simple_command(text):
    assert filled(text, "a b") == f"{text} 'a b'"


@pytest.mark.parametrize(
    "text",
    ["a | b", "a; b", "a && b", "a &", "a\nb", "(a)", "{ a; }", "a >", "a # b", "A=1", "a \\", "if a; then b; fi"],
)
def test_anything_but_a_simple_command_asks_for_a_placeholder(text):
    assert "put {} there" in refusal(text)


def test_a_number_counts_as_a_placeholder():
    assert filled(["echo", "{#}"], "a") == ["echo", "1"]


def test_without_a_template_the_items_are_commands():
    assert filled([], "echo $x | wc") == "echo $x | wc"
    assert filled([], ("echo", "a"), names=[None, None]) == "echo a"


@pytest.mark.parametrize("options", [{"is_grouped": True}, {"appends_items": False}])
def test_groups_and_blocks_need_a_template(options):
    assert "need a template" in refusal([], **options)


@pytest.mark.parametrize(("words", "cause"), [("", "empty"), (" ", "empty"), (["", "a"], "empty"), ("a\0", "NUL")])
def test_a_template_that_cannot_run_is_refused(words, cause):
    assert cause in refusal(words)


def test_a_template_for_blocks_gets_no_items():
    assert filled("sort | uniq", (), names=(), appends_items=False) == "sort | uniq"
    assert filled("gzip > {#}.gz", (), names=(), appends_items=False) == "gzip > 1.gz"
    assert "{{}}" in refusal(["wc", "{}"], names=(), appends_items=False)


def test_the_workers_number_is_stored_as_its_variable():
    assert filled("x {%} {%}a $(({%} - 1))", "a") == "x $PTASKD_WORKER ${PTASKD_WORKER}a $(($PTASKD_WORKER - 1))"
    assert filled(["time", "gpu={%}", "$x", "{}"], "a") == "exec time gpu=$PTASKD_WORKER '$x' a"
    assert "write $PTASKD_WORKER" in refusal("cat <<'E'\n{%}\nE")


def test_numbers_may_stand_where_items_may_not():
    assert filled("sh -c 'echo {#} {%}' `x {#}`", "a") == "sh -c 'echo 1 '\"$PTASKD_WORKER\"'' `x 1`"


def test_an_exported_function_is_called_through_the_shell():
    assert filled(["f", "a b"], "c", functions=[b"f"]) == "f 'a b' c"
    assert template(["g", "f"], functions=[b"f"]).kind is Kind.ARGV


@pytest.mark.parametrize(
    ("words", "called"),
    [(["f", "g"], {b"f"}), ("f", {b"f"}), ("x f {} | A=1 g", {b"g"}), ('x "$(f {})"', {b"f"}), (["x", "f"], set())],
)
def test_it_knows_the_functions_that_it_calls(words, called):
    assert template(words, functions=[b"f", b"g"]).functions_called == called


def test_several_sources_give_one_word_each():
    assert filled(["x", "-{}", "{2}"], ("a", "b"), names=[None, None]) == ["x", "-a", "-b", "b"]
    assert filled("x", ("a", "b c"), names=[None, None]) == "x a 'b c'"


def test_a_group_repeats_each_word_that_holds_an_item():
    assert filled(["x", "{#}:{}", "{#}", "{1.}"], "a.c", "b.c") == ["x", "1:a.c", "2:b.c", "1", "a", "b"]
    assert filled("for f in d/{}; do x; done > {#}", "a", "b") == "for f in d/'a' d/'b'; do x; done > 1"


@pytest.mark.parametrize("text", ["x > {}.out", "a={} x", "case {} in a) ;; esac", "[[ -f {} ]]", "x <<< {}"])
def test_several_items_are_refused_where_the_shell_takes_one_word(text):
    assert "several items" in refusal(text, is_grouped=True)
    assert "several items" in refusal(text, names=[None, None])
    with pytest.raises(UsageError, match="several items"):
        filled(text, ("a", "b"), names=None)


@pytest.mark.parametrize("words", ["x {} a{1/} > {#}", ["x", "{}", "a{1/}", "{#}"], "x"])
def test_sizes_cover_the_command_and_a_pointer_for_each_word(words):
    made, group = template(words, is_grouped=True), inputs("a", "it's", "", "d/" + "e" * 500)
    command = made.fill(group)
    needed = len(command) + 1 + 8 * len(re.split(b"[ \0]", command))
    assert needed <= made.base_size + sum(map(made.size, group)) <= needed + 40


@pytest.mark.parametrize("words", ["x {2}", ["x", "{2}"]])
def test_a_bad_input_is_refused_by_its_number(words):
    with pytest.raises(UsageError, match="input 2 has no column 2"):
        filled(words, ("a", "b"), "a", names=None)
    with pytest.raises(UsageError, match="input 1 has a NUL"):
        filled(words, ("a", "b\0c"), names=None)


@pytest.mark.parametrize(
    ("words", "where", "safe_form"),
    [
        (["sh", "-c", "echo {}"], "script", """sh -c '... "$1"' _ {}"""),
        (["env", "A=1", "/bin/bash", "-o", "pipefail", "-ec", "echo {1.}"], "script", "_ {1.}"),
        (["bash", "-c", "echo {}", "{%}"], "script", "_ {}"),
        (["bash", "-c"], "script", "_ {}"),
        ("sh -c", "script", "_ {}"),
        ("a | nice 'bash' -c \"echo {}\"", "script", "_ {}"),
        ('echo "$(sh -c 2>&1 "$(echo {})")"', "script", "_ {}"),
        ("\"$SHELL\" -c 'echo {}'", "script", "_ {}"),
        ("cat <<E\n{}\nE", "here-document", "item={};"),
        ("cat <<A <<-'B' | wc\nA\n\t{}\n\tB", "here-document", "item={};"),
        ("cat <<E\n E\n{}", "here-document", "item={};"),
        ("cat <<{}", "here-document", "item={};"),
        ("echo `cat '{}'`", "backticks", "$(... {})"),
        ('echo "`cat {}`"', "backticks", "$(... {})"),
        ("echo $'\\'{}'", "$'...'", "$'...'{}"),
        ('echo $"{}"', '$"..."', '"{}"'),
        ("echo ${x:-{}}", "${...}", "item={};"),
        ('echo "${x:-$(cat "{}")}"', "${...}", "item={};"),
        ("echo $(( (1) + {} ))", "arithmetic", "expr {}"),
        ("echo $[{}]", "arithmetic", "expr {}"),
        ("if (( $(cat {}) )); then :; fi", "arithmetic", "expr {}"),
        ("for ((i = 0; i < {}; i++)); do :; done", "arithmetic", "expr {}"),
        ("a[1 + {}]=x", "subscript", "key={};"),
        ("a=([{}]=x)", "subscript", "key={};"),
        ("declare a[{}]=x", "subscript", "key={};"),
        ("x {a[{}]}>file", "subscript", "key={};"),
        ("echo x{1..{}}", "range", "$(seq 1 {})"),
        ("echo # {}", "comment", "{{}}"),
        ("echo $(a;#{}\n)", "comment", "{{}}"),
        ("echo >& '{}'", "after >&", "> {} 2>&1"),
        ("echo \\{}", "backslash", "\\\\{}"),
        ('echo "\\{}"', "backslash", "\\\\{}"),
        ("echo ${}", "after a $", "\\${}"),
        ('echo "${/}"', "after a $", "\\${/}"),
    ],
)
def test_a_placeholder_that_cannot_be_quoted_is_refused_showing_the_safe_form(words, where, safe_form):
    cause, remedy = refusal(words).split("; ", 1)
    assert where in cause
    assert safe_form in remedy


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("echo '{}", "' that is never closed"),
        ('echo {} "', '" that is never closed'),
        ("echo {} `", "` that is never closed"),
        ("echo $(cat {}", "( that is never closed"),
        ("echo {} ${x", "add the }"),
        ("a=({}", "array"),
        ("echo {})", "closes nothing"),
        ("echo $((a); b {})", "( ( with a space"),
        ("echo $\\\n(cat {})", "join its two lines"),
        ('echo "$\\\n{}"', "backslash and a newline"),
        ("cat <\\\n<E\n{}", "backslash and a newline"),
        ("cat <<$x\n$x\n{}", "delimiter"),
        ("cat <<E\n\\\nE\n{}", "end is unclear"),
        ("echo $(cat <<E\nE) {}", "end is unclear"),
        ("echo $(cat <<E) {}", "outside"),
        ("""echo "${x:-'}'}" {}""", "read differently"),
        ("[[ a =~ (#) ]] && x {}", "comment"),
        ("echo ${ cat {}; }", "$(...)"),
        ("echo {}\\", "backslash at its end"),
        ("{a," * 10_000 + "{}", "nesting"),
        ("echo $(a=(\\'{}))", "misreads"),
        ("echo $( ((1 << 2))\nx {})", "misreads"),
        ("echo $(cat <<A <<B\nA\nB\n) {}", "misreads"),
        ("coproc x {}", "coproc"),
        ("$(" * 10_000 + "{}", "nesting"),
    ],
    ids=lambda value: value[:30],
)
def test_text_that_cannot_be_followed_is_refused(text, cause):
    assert cause in refusal(text)


def test_nesting_up_to_the_limit_is_accepted():
    text = 'x "$(' * MAX_NESTING + "x {}" + ')"' * MAX_NESTING
    assert filled(text, "a b") == text.replace("{}", "'a b'")
