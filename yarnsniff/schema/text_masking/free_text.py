"""Finds secrets in text that has no structure: diagnostics, stack traces, URLs, the tail of a log.

Every pattern is anchored or bounded, so time is linear in the text. They compile on first use.
"""

import itertools
import re
from collections.abc import Callable
from functools import lru_cache, partial

from yarnsniff.schema.text_masking.commands import MASK, CommandMasker, unquote_word
from yarnsniff.schema.text_masking.log_tails import mask_log_lines, mask_output, mask_truncated_lines

# The values that the steps have masked, each with whether the text marked it as a secret.
type MaskedValues = list[tuple[str, bool]]

HIDDEN = "\x1a"  # ASCII's substitute character, which replaces each byte of a known secret
PLAIN = re.compile(r"[\w./-]{0,25}")

ALWAYS_SECRET = (
    r"passw(or)?d|passphrase|secret|(?<![a-z])(pw|pass)(?![a-z])|pwd(?![a-z])|_key$"
    r"|(store|key|db|user|admin|root|sql|pg|ssh|ftp|smtp|ldap|proxy|redis)(pass|pw(?![a-z]))"
    r"|(api|access|private|account|encryption|signing|auth|master|session|license)[._-]?key"
)
# Hadoop's own messages use these words in prose.
OFTEN_SECRET = (
    r"token|credential|authorization|signature|cookie|jaas|(?<![a-z])(sig|sas|jwt|auth|delegation)$"
)
SECRET_METADATA = (
    r"(file|path|dir|location|provider|manager|exception|error|enabled?|required|interval|lifetime|kind|type"
    r"|name|class|renewer|count|identifier|proto|tokenizer|invalidtoken|resource_key|key_?id|token_?id|\.java|\$pwd|oldpwd)$"
)
NAMED = (
    r"(?<![\w.$-])(?P<name>[\w.$-]+)"
    r"""(?P<link>(?:\\?["'])?\]?[ \t]{0,8}(?:=>|->|[=:,]|%3[ADad])[ \t]{0,8}|(?: is| was)?[ \t]{1,8})"""
    r"""(?:[ub](?=['"]))?"""
)
VALUE = r"""\\"(?:[^\\\n]|\\[^"\n])*(?:\\")?|(?:"(?:[^"\\\n]|\\.)*"?|'[^'\n]*'?)[^\s,;)\]}]*|\S+"""
# A list or tuple prints a name and its value as consecutive items.
ITEM = r"""\\?"[^"\n]*"?|'(?:[^'\\\n]|\\.)*'?|\S+?(?=,\s|[)\]]+[,;.]?(?:\s|$)|\s|$)"""
YARN_WORD = (
    r"(?i)\W*((application|appattempt|container|job|attempt)_\w+|[a-z_]+('[st])?|[0-9]{1,5})\W*|.*\.java:.*"
    r"|\W*(owner|renewer|realUser|issueDate|maxDate|sequenceNumber|masterKeyId|kind|service|ident)[=:].*"
    r"|\([a-z]+(\.[a-z-]+){2,}\)\W*"  # a property's name
)

# What follows each of these, up to the end of its line, is a command line.
COMMAND_PREFIXES = (
    r"\|- (?:[0-9]{1,10} ){4}\([^\n]{0,64}?\)(?: -?[0-9]{1,20}){4} ",  # the NodeManager's process dump
    # bash, when a signal ends the program
    r"line [0-9]{1,9}: {1,8}[0-9]{1,10} [A-Z][A-Za-z ]{2,40}?(?:\(core dumped\) {1,30}| {2,30})",
    r"^\+{1,8} ",  # bash -x
    r"(?i:\b(?:command(?: line| array(?: for failed execution)?)?|cmd|cmdline)) ?[=:] ?",
)
# In each of these, what is not in a group is secret.
SECRET_PATTERNS = (
    r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----)[^-]*()",
    # Before the @, these schemes have a storage container or an endpoint's name.
    r"((?<!abfs)(?<!abfss)(?<!wasb)(?<!wasbs)(?<!oci)(?<!spark)(?<!\.tcp)://)[^\s/?#]+(@)",
    r"(?i)(%3A%2F%2F)(?:[\w.~+-]|%(?!2F|40)){1,256}(%40)",
    r"(\b(?:beeline|sshpass|mongo\w{0,8}|docker login)\b[^\n]{0,512}?"
    r"[ '\"]-[pw]['\"]?,? ?)(?:'[^'\n]*'?|\S+)()",
    r"(\bmysql\w{0,8}\b[^\n]{0,512}?[ '\"]-p)(?:'[^'\n]*'?|\S+)()",
    r"(\bredis-cli\b[^\n]{0,512}? -a )\S+()",
    r"(\b(?:sqlplus|sqlldr|expdp|impdp) (?:-\w+ )?\w{1,64}/)[^\s@]+()",
    r"(\b(?:\w{0,32}(?:Credentials|BasicAuth|PasswordAuthentication)|auth=)\([^\s,()=]{1,64}, ?)[^\s)]+()",
    r"(://)[^\s/:@]{1,128}:(?![0-9]{1,5}/)[^\s@]{1,128}(@)",  # S3 keys hold slashes
    r"(jdbc:oracle:\w{1,8}:)[^\s@]{1,256}(@)",
    r"(?i)(\b(?:authorization\W{1,4}(?:basic|negotiate|digest)|bearer) )\S+()",
    r"(?i)(\bidentified by )(?:'[^'\n]*'?|\S+)()",
    r"((?<!\S)(?:-u|--user) [^\s:]{1,64}:)\S+()",
    r"(-shell_env[ =][\w.]{1,128}=)(?:'[^'\n]*'?|\"[^\"\n]*\"?|\S+)()",
    r"(\b(?:export|declare -x) \w{1,128}=)[^\n]+()",
    r"(Picked up \w{1,32}: )[^\n]+()",
    r"()(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*()",  # JSON Web Token
)
# A shell quotes what it cannot run, and a password with `(`, `&` or a quote in it is a usual reason.
SHELL = r"(?:sh: (?:[0-9]{1,9}: )?|line [0-9]{1,9}: )"
PROGRAM_OR_PATH = (
    r"(?:(?:exec|source|cd|env): )?(?:[a-z][a-z_.+-]{0,40}(?:[0-9](?:\.[0-9]{1,2})?)?|[A-Z][a-z]{0,12}"
    r"|[a-z]{1,3}[0-9]{1,2}[a-z_-]{1,16}|[a-z]{1,16}[0-9]{0,2}(?:[_-][a-z]{0,16}[0-9.]{0,6}){1,4}"
    r"|[\w.+-]{1,64}\.(?:sh|py|pl|rb|R|jar|pex|bin)"
    r"|(?:[a-z_.][a-z0-9_.-]{0,64}|\$?[A-Z_]{1,32})?(?:/[\w.+-]{1,255}){1,64}): "
)
SHELL_ERROR_PATTERNS = (
    rf"({SHELL}(?:[a-z]{{1,16}}: )?`)[^\n]+()",  # the whole line, after a syntax error
    r"(near unexpected token `)(?![^\w\n]{1,3}'|newline')[^\n]+()",
    rf"({SHELL})[^\n]{{1,4096}}(: (?:[Bb]ad substitution|ambiguous redirect))",
    rf"({SHELL})(?!{PROGRAM_OR_PATH}|line [0-9]|[0-9]+: )[^\n]{{1,256}}"
    r"(: (?:(?:command )?not found|No such file or directory))",
)
# A node keeps the last 10,000 characters of diagnostics, which an AM or the RM may then quote. The line that
# is cut has lost whatever marked it as secret.
DIAGNOSTICS_LIMIT = 10_000
TRUNCATED_DIAGNOSTICS = (
    rf"(?s)(\A|diagnostics = |Diagnostics: )(?=.{{{DIAGNOSTICS_LIMIT}}}(?:\Z|For more detailed))[^\n]+"
)
# A command truncated elsewhere is recognised by its end: its redirection, or the next line of a process dump.
COMMAND_SUFFIXES = (
    r"(?m)^()[^\n]* 2> ?/\S{0,512}/container_[^\n]*()",
    r"(?m)^()(?!\t\|- )[^\n]+( \n(?=\t\|- [0-9]|\n\[[^\n]{23}\]Container killed on request))",
)
STACK_FRAME = r"\n\tat [\w.$/<>]+\([\w .:]*\)"
XML_PROPERTY = r"(<name>([^<]{1,256})</name>\s{0,64}<value>|<([\w.-]{1,64})>)([^<]+)(?=</)"
MIN_ENCODED_LENGTH = 26
ENCODED = rf"(?<![\w+/-])[\w+/-]{{{MIN_ENCODED_LENGTH},}}(={{1,2}}(?![\w'\"/$]))?"
# `?` replaces each character outside ASCII.
IS_ENCODED_CHARACTER = bytes(chr(code).isalnum() or chr(code) in "_+/-?" for code in range(256))
CHARACTER_CLASSES = bytes(
    1 if chr(code).islower() else 2 if chr(code).isupper() else 3 if chr(code).isdigit() else 0
    for code in range(256)
)


def mask_text(text: str) -> str:
    """Masks password-like values, encoded keys, command arguments, and log lines that state no error."""
    if PLAIN.fullmatch(text):
        return text
    # Frames hold no secret, but every remote exception has "auth" in one.
    lowered = re.sub(rf"{STACK_FRAME}(?![^\n])", "", text).lower()
    for prefilter, step in STEPS:
        if prefilter(lowered):
            text = step(text, [])
    return re.sub(f"(?:{MASK})?{HIDDEN}+(?:{MASK})?", MASK, text) if HIDDEN in text else text


def find_secrets(text: str) -> MaskedValues:
    """Returns the values that `mask_text` masks in `text`, apart from whole lines."""
    masked_values: MaskedValues = []
    text = re.sub(STACK_FRAME, "", text)
    lowered = text.lower()
    for prefilter, step in VALUE_STEPS:  # each on the original, since one's mask may cover another's marker
        if prefilter(lowered):
            step(text, masked_values)
    return [
        (value, is_marked) for value, is_marked in masked_values if MASK not in value and HIDDEN not in value
    ]


def is_secret_name(name: str) -> bool:
    return _classify_name(name[-128:]) is not None


@lru_cache(maxsize=4096)
def _classify_name(name: str) -> str | None:
    """Return "always" or "often" by how reliably `name` denotes a secret, or None if it does not."""
    name = name.lower().rstrip(".")
    if re.search(SECRET_METADATA, name):
        return None
    return "always" if re.search(ALWAYS_SECRET, name) else "often" if re.search(OFTEN_SECRET, name) else None


def _mask_truncated_diagnostics(text: str, masked_values: MaskedValues) -> str:
    """Mask the first line of truncated diagnostics, and treat the rest as a log tail without its heading."""
    find = re.search if "iagnostics" in text else re.match  # without a label, only the start can match
    cut = len(text) >= DIAGNOSTICS_LIMIT and find(TRUNCATED_DIAGNOSTICS, text)
    return (
        text[: cut.end(1)] + mask_log_lines(MASK + mask_truncated_lines(text[cut.end() :])) if cut else text
    )


def _mask_commands(text: str, masked_values: MaskedValues) -> str:
    def mask_match(match: re.Match[str]) -> str:
        masker = CommandMasker()
        masked_line = masker.mask_part(match["line"])
        if match["dump"]:  # after the other leads, the words may be prose
            masked_values.extend((unquote_word(word), False) for word in masker.masked_words)
        return match[1] + masked_line

    dump, *other_prefixes = COMMAND_PREFIXES
    return re.sub(rf"(?m)((?P<dump>{dump})|{'|'.join(other_prefixes)})(?P<line>[^\n]+)", mask_match, text)


def _mask_patterns(patterns: tuple[str, ...], text: str, masked_values: MaskedValues) -> str:
    """Mask the text between the two groups of each of `patterns`."""

    def mask_match(match: re.Match[str]) -> str:
        value = match.string[match.end(1) : match.start(2)]
        if match[2] in ("@", "%40"):  # a user name precedes the password
            value = re.split("/" if "oracle" in match[1] else ":|%3[Aa]", value, maxsplit=1)[-1]
        is_marked = not re.search("export|declare|shell_env|Picked", match[1])
        masked_values.append((value.strip("'\",]"), is_marked))
        return match[1] + MASK + match[2]

    for pattern in patterns:
        text = re.sub(pattern, mask_match, text)
    return text


def _mask_xml(text: str, masked_values: MaskedValues) -> str:
    def mask_match(match: re.Match[str]) -> str:
        if not is_secret_name(match[2] or match[3]):
            return match[0]
        masked_values.append((match[4], True))
        return match[1] + MASK

    return re.sub(XML_PROPERTY, mask_match, text)


def _mask_named_values(text: str, masked_values: MaskedValues) -> str:
    """Mask the values that follow password-like names."""
    pieces, copied_until, checked_until = [], 0, 0
    for name_match in re.finditer(NAMED, text):
        secrecy = _classify_name(name_match["name"][-128:]) if name_match.start() >= copied_until else None
        if not secrecy:
            continue
        is_assigned = _is_assignment(name_match, secrecy)
        pattern = re.compile(ITEM if "," in name_match["link"] else VALUE)
        value = (
            pattern.match(text, name_match.end())
            if is_assigned or name_match.start() >= checked_until
            else None
        )
        if not value:
            continue
        checked_until = value.end()
        if is_assigned or value[0][0] in "'\"" or _is_password_like(value[0]):
            pieces += [text[copied_until : value.start()], MASK]
            copied_until = value.end()
            masked_values += [
                (form, is_assigned or secrecy == "always") for form in _list_value_forms(value[0])
            ]
    return "".join([*pieces, text[copied_until:]])


def _list_value_forms(value: str) -> set[str]:
    """Return the possible secrets in `value`. Unless it is quoted, it may end at any delimiter."""
    if quoted := re.match(r"""\\?(['"])((?:\\.|(?!\1).)*)\1""", value):
        return {quoted[2], unquote_word(value)}
    return {value.strip("\\'\",;.)]}"), re.split(r"[&;,]|%26", value, maxsplit=1)[0].strip("\\'\")]}")}


def _is_assignment(name_match: re.Match[str], secrecy: str) -> bool:
    """Return True if `name_match` assigns a value, and False if it is a word in a sentence."""
    name, link = name_match["name"], name_match["link"]
    if name.startswith("-") or "=" in link or "->" in link or "%" in link:
        return True
    if "," in link:  # a tuple, or Flink's "property: name, value"
        is_tuple = (
            name_match.string[max(name_match.start() - 2, 0) : name_match.start()].strip("'\"").endswith("(")
        )
        return secrecy == "always" and (is_tuple or "." in name or link[0] in "\\'\"")
    return ":" in link and (secrecy == "always" or link[0] in "\\'\"")


def _is_password_like(value: str) -> bool:
    """Return True if `value` is not an ordinary word, a small number or a YARN id."""
    return len(value) > 256 or (len(value) > 5 and not re.fullmatch(YARN_WORD, value))


def _mask_encoded(text: str, masked_values: MaskedValues) -> str:
    return re.sub(ENCODED, lambda match: MASK if is_random_text(match[0], bool(match[1])) else match[0], text)


def is_random_text(word: str, is_padded: bool) -> bool:
    """Return True if `word` looks like base64.

    Base64 changes character class at about 60% of its characters, and names and paths at under 30%.
    """
    classes = word.encode("ascii", "replace").translate(CHARACTER_CLASSES).replace(b"\0", b"")
    if b"\1" not in classes or b"\2" not in classes:
        return False
    if is_padded and len(word) % 4 == 0:
        return True
    changes = sum(a != b for a, b in itertools.pairwise(classes))
    return changes > len(word) * (0.42 if b"\3" in classes else 0.55)


def _make_prefilter(*keywords: str) -> Prefilter:
    """Return a test for any of `keywords`. On long text, a pattern is much slower."""
    return lambda text: any(map(text.__contains__, keywords))


def _has_long_word(text: str) -> bool:
    """Return False if ENCODED cannot match in `text`."""
    return b"\1" * MIN_ENCODED_LENGTH in text.encode("ascii", "replace").translate(IS_ENCODED_CHARACTER)


# Each step runs only on text that passes its prefilter, which keeps most patterns uncompiled in most runs.
type Prefilter = Callable[[str], bool]  # takes the text in lower case
type Step = tuple[Prefilter, Callable[[str, MaskedValues], str]]
_PATTERN_STEP: Step = (
    _make_prefilter(
        *("@", "%40", "-----", "bearer", "auth", "identified", "-u ", "--user"),
        *("shell_env", "export", "declare", "picked", "eyj", "credentials("),
        *("beeline", "sshpass", "mongo", "docker login", "sql", "redis-cli", "pdp "),
    ),
    partial(_mask_patterns, SECRET_PATTERNS),
)
_COMMAND_STEP: Step = (_make_prefilter("|- ", "line ", "+ ", "command", "cmd"), _mask_commands)
_XML_STEP: Step = (_make_prefilter("</"), _mask_xml)
_NAME_STEP: Step = (
    _make_prefilter(
        *("pass", "pw", "secret", "key", "token", "cred", "auth"),
        *("sig", "cookie", "jaas", "sas", "jwt", "delegation"),
    ),
    _mask_named_values,
)
VALUE_STEPS = (_XML_STEP, _NAME_STEP, _PATTERN_STEP, _COMMAND_STEP)
STEPS: tuple[Step, ...] = (
    (lambda text: True, _mask_truncated_diagnostics),
    (_make_prefilter("bytes of"), lambda text, masked_values: mask_truncated_lines(text)),
    _COMMAND_STEP,
    _PATTERN_STEP,
    (_make_prefilter("sh: ", "line ", "unexpected token"), partial(_mask_patterns, SHELL_ERROR_PATTERNS)),
    (_make_prefilter(" 2>", " \n"), partial(_mask_patterns, COMMAND_SUFFIXES)),
    _XML_STEP,
    _NAME_STEP,
    (
        _make_prefilter("bytes of", "output:", "exception", "stderr:", "stdout:"),
        lambda text, masked_values: mask_output(text),
    ),
    (_has_long_word, _mask_encoded),
)
