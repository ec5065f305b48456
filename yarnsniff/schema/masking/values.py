"""Decides which masked values are searched for in other text.

A marked value has a password-like name. Any other is masked only as a precaution, and most of those are
paths, numbers or common words, without which diagnostics would be unreadable.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from yarnsniff.schema.masking.matcher import MIN_LENGTH, ClassifiedValue, ValueKind
from yarnsniff.schema.text_masking.commands import CommandMasker, unquote_word
from yarnsniff.schema.text_masking.free_text import find_secrets, is_random_text, is_secret_name

_MIN_SUBSTRING_LENGTH = 6  # also the minimum length of an unmarked value
_MAX_COMMON_WORD_LENGTH = 8  # an unmarked word in one case, up to this length, is matched only whole
_MAX_PHRASE_LENGTH = 128
_MAX_VALUE_LENGTH = 4096
_PATH = re.compile(
    r"(?:\.{0,2}/|~/|\$\{?[A-Z_]+\}?/|\{\{\w+\}\}|<LOG_DIR>|file:/|local:/|[a-z][\w+.:-]{1,24}://)\S*"
)
_ORDINARY = re.compile(
    r"[0-9]{1,7}(?:[.:,-][0-9]{1,7})*[a-zA-Z]{0,2}|1[0-9]{9}(?:[0-9]{3})?"  # numbers, addresses, timestamps
    r"|[0-9]{4}-[0-9]{2}-[0-9]{2}[T0-9:.Z+-]*|v?[0-9]+(?:\.[0-9]+)+-[\w.-]+"  # dates, versions
    r"|(?:container|application|appattempt|attempt|job|task|dag|vertex)_[0-9e]\w+"
    r"|(?:[a-z][a-z0-9_]*\.){2,}[A-Za-z][\w$]*(?::[0-9]+)?|[a-z][a-z0-9.-]*:[0-9]{2,5}"  # classes, hosts
    r"|(?:[A-Z][a-z]+)+(?:Exception|Error)|[a-z]{2}_[A-Z]{2}\.[\w-]+"
    r"|[\w./+-]+\.(?:jar|py|sh|R|zip|gz|tgz|xml|json|ya?ml|conf|properties|txt|csv|sql|log|keytab|jks|so)"
    r"|[a-z_.-][a-z0-9_.-]*(?:/[a-z0-9_.*-]+)+/?|(?:python|java|jdk|hadoop|spark|scala)-?[0-9.]*"
    r"|[0-9]{1,13}b|[\w./]+=ALL-UNNAMED|[12]?>>?/\S*"  # sizes in bytes, module options, redirections
    r"|--?[a-z]+(?:[._-][a-z]+)*|-XX:[+-]?\w+(?:=[0-9]+\w?)?|\$\{?[A-Z_]+\}?|\{\{\w+\}\}|\W{1,5}|\*+"
)
# Words of Hadoop's diagnostics and of common settings. A value with no other word is not searched for.
_COMMON_WORDS = frozenset(
    """
    a access active address admin all allocate allocated already am an and apache application applications
    argument attempt auth authentication available bash batch beyond by bytes cache cannot capacity class
    client cluster code command completed config configuration connect connection console container
    containers context core cores count created data database debug default delegation denied diagnostics
    directory disable disabled disk download driver empty enable enabled error exception executor exit
    exited expired export fail failed failing failure false fatal file files filesystem finished flink for
    found from guaranteed hadoop hdfs heap hive host import in incorrect info input invalid is java job
    kerberos key kill killed launch limit limits line local localhost localizer log lost main manager map
    mapred mapreduce master max maximum memory message min minimum missing mode module name no node
    nodemanager none not null of off on opportunistic option output password path permission physical port
    preempted process provided python queue read reduce refused request required resource resourcemanager
    resources retry root run running runtime scheduler script secret server service shell shuffle signal
    simple sleep space spark stack stage standby start started state status stderr stdout stop stopped
    stream streaming string submit succeeded success system table task tez the thread time timeout to token
    trace true type unknown unlimited unnamed usage user value vcores version virtual warn warning with
    worker write wrong yarn yes
    """.split()  # noqa: SIM905
)
_PASSWORD_LIKE = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*[0-9])")
_SEPARATOR = re.compile(r"""<CPS>|<LOG_DIR>|[\s,;&|'"`(){}\[\]<>]+""")
_NAME_PREFIX = re.compile(r"\A(?:-D[\w.-]+=|[\w.-]+=(?=[^=]))")


def classify_value(value: str, is_marked: bool) -> Iterator[ClassifiedValue]:
    """Yields the patterns for a masked `value` and for those of its parts that a program may print alone."""
    value = value[:_MAX_VALUE_LENGTH]
    if is_marked and not _is_common(value) and not _PATH.fullmatch(value):
        if len(value) <= _MAX_PHRASE_LENGTH or " " not in value:
            is_short = len(value) < _MIN_SUBSTRING_LENGTH
            yield ValueKind.SECRET_WORD if is_short else ValueKind.SECRET, value.encode(errors="replace")
    elif _ORDINARY.fullmatch(value):
        return
    parts = {_NAME_PREFIX.sub("", part) for part in _SEPARATOR.split(value)}
    assigned_value = _NAME_PREFIX.sub("", value)
    is_setting = value.startswith("-") or _PATH.match(assigned_value) or _ORDINARY.fullmatch(assigned_value)
    if len(value) <= _MAX_PHRASE_LENGTH and not is_setting:
        parts.add(value)
    for part in parts:
        if _PATH.fullmatch(part):
            is_key = is_marked and part == value and is_random_text(part, is_padded=False)
            segments = [
                word for word in re.findall(r"\w{16,}", part) if is_random_text(word, is_padded=False)
            ]
            yield from ((ValueKind.PRIVATE, word.encode()) for word in ([part] if is_key else segments))
        elif len(part) >= _MIN_SUBSTRING_LENGTH and not _ORDINARY.fullmatch(part.strip(":")):
            for word in {part, *part.split(":")}:
                yield from _classify_unmarked_word(word)


def _classify_unmarked_word(word: str) -> Iterator[ClassifiedValue]:
    if (
        len(word) < _MIN_SUBSTRING_LENGTH
        or _is_common(word)
        or _ORDINARY.fullmatch(word)
        or _PATH.match(word)
    ):
        return
    is_plain = len(word) <= _MAX_COMMON_WORD_LENGTH and word.isalpha() and (word.islower() or word.isupper())
    yield ValueKind.PRIVATE_WORD if is_plain else ValueKind.PRIVATE, word.encode(errors="replace")


def _is_common(value: str) -> bool:
    words = re.split(r"[\s_.,:-]+", value.lower().strip(" .,:*"))
    return len(value) < MIN_LENGTH or words == [""] or _COMMON_WORDS.issuperset(words)


def classify_text(text: str) -> Iterator[ClassifiedValue]:
    """Yields the patterns for the secrets that `mask_text` recognises in `text`."""
    for value, is_marked in find_secrets(text):
        yield from classify_value(value, is_marked)


def classify_variable(name: str, value: str) -> Iterator[ClassifiedValue]:
    """Yields the patterns for a variable or map entry whose value is masked."""
    yield from classify_value(value, is_secret_name(name))
    yield from classify_text(value)


def classify_command(parts: Sequence[str]) -> Iterator[ClassifiedValue]:
    """Yields the patterns for a command's masked words, and its program as a public name."""
    masker = CommandMasker()
    masker.mask_part(line := " ".join(parts))
    yield from classify_names(masker.programs)
    for word in masker.masked_words:
        for form in {word.strip("'\""), unquote_word(word)}:
            yield from classify_value(form, is_marked=False)
    if masker.masked_words:
        yield from classify_text(line)


def classify_names(names: Iterable[str]) -> Iterator[ClassifiedValue]:
    """Yields user, queue, application or program names, which exempt an equal unmarked value."""
    for name in (name[:_MAX_PHRASE_LENGTH] for name in names):
        for form in {name, name.rpartition("/")[2], *re.split(r"[\W_]", name), *re.split(r"[@/]", name)}:
            if not _PASSWORD_LIKE.match(form):
                yield ValueKind.PUBLIC, form.encode(errors="replace")


def classify_binary(data: bytes) -> Iterator[ClassifiedValue]:
    """Yields the patterns for opaque bytes, such as service data, and for the text in them."""
    if len(data) >= 8 and not data.isascii():
        yield ValueKind.PRIVATE, data[:_MAX_PHRASE_LENGTH]
    for text in re.findall(rb"[ -~]{6,}", data[:_MAX_VALUE_LENGTH]):
        if not re.search(rb"(job|application)_[0-9]", text):  # a job token holds its id
            yield from classify_variable("", text.decode())
