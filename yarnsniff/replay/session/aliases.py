"""Consistent aliases for the names in typed fields and in free text.

Free text can contain any name, so only its public words and numbers are kept. Every other word is renamed.
"""

import ipaddress
import re
from collections import Counter
from functools import cache, lru_cache
from importlib.resources import files
from typing import Literal

NameKind = Literal["user", "queue", "rack", "label", "host", "name"]

# Names that are never renamed, even in typed fields and paths.
_STANDARD_NAMES = frozenset(
    """
    root default default-rack rack localhost masked tmp user usercache appcache filecache nmprivate staging
    local var lib usr bin sbin bash jar xml txt csv json zip tar gz tgz py java scala sh so conf properties
    split splitmetainfo job hdfs file http https
    """.split()  # noqa: SIM905
)
_ID = r"(?:application|appattempt|container|job|attempt|task)_(?:e[0-9]+_)?[0-9]+(?:_(?:[0-9]+|[mr](?=_)))+"
_EMBEDDED_IP = r"(?<![0-9])(?:[0-9]{1,3}[._-]){3}[0-9]{1,3}(?![0-9])"  # as in ip-10-20-30-40
_NAME_PART = re.compile(rf"{_ID}|{_EMBEDDED_IP}|[^\W_]+")
_PUBLIC_VALUE = re.compile(
    rf"{_ID}|(?!{_EMBEDDED_IP})[0-9][0-9.-]*(?:T[0-9]+)?(?i:[kmgt]i?b?|[bshdlz]|ms|st|nd|rd|th)?"
    r"|0x[0-9a-fA-F]+|Xm[sx][0-9]+[kmgKMG]?|d?[rwxt-]{2,9}|[A-Za-z]"
)
_PUBLIC_CLASS = (
    r"(?:org\.(?:apache|eclipse|mortbay)|javax?|jdk|sun|com\.(?:sun|google)|io\.netty|scala|py4j)"
    r"(?:\.[a-z0-9_]+)*\.[A-Z][a-zA-Z0-9_$]*(?:\.[\w$]+|\.<\w+>)*"
)
_TEXT_TOKEN = re.compile(
    rf"(?P<code>{_PUBLIC_CLASS}(?:\([\w$]+\.(?:java|scala))?)"
    r"|(?P<scheme>[a-z][a-z0-9]{1,15})://(?P<authority>[^\s/'\"?]*)(?P<rest>[^\s'\"]*)"
    r"|(?P<path>(?<![\w.\]-])/(?![0-9]{1,3}\.[0-9]{1,3}\.|\[)[^\s'\"]+)"
    r"|(?P<ip>[0-9]{1,3}(?:\.[0-9]{1,3}){3}\b|(?<![\w:])(?=\w*::|(?:\w+:){7})[0-9a-fA-F:]{2,38}[0-9a-fA-F]\b)"
    r"|(?P<realm>(?<=\w)@[A-Za-z][\w.-]*\.[A-Za-z]+)"
    r"|(?P<word>\w(?:[\w$.-]*[\w$])?)"
)
_CAMEL_CASE_PART = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^A-Za-z]+")
_PROPERTY = re.compile(r"D?(?:yarn|hadoop|ipc|dfs|fs|io|mapreduce|mapred|spark|tez|java)\.")
_DOMAIN = re.compile(
    r"(?i).*\.(?:com|net|org|io|edu|gov|cloud|internal|local|localdomain|lan|corp|example|test)"
)
# Contexts in Hadoop's messages that identify a word as a name, even if it is also a public word.
_NAME = r"(?<![\w.-])(\w[\w.-]{0,252}(?<!\.))"
_NAME_CONTEXTS: tuple[tuple[NameKind, str], ...] = (
    ("user", rf"(?i:user(?:name)?|owner|renewer|ugi|group) ?= ?['\"]?{_NAME}"),
    ("user", rf"\b[Uu]ser:? {_NAME} (?:not found|cannot|does not|doesn't|is not)"),
    ("user", rf"\b(?:by|for|as|impersonate) user:? {_NAME}(?=[,;.]?(?:$|\n| to ))"),
    ("user", rf"{_NAME}(?: \(auth:|(?:/[\w.-]+)?@[A-Z][A-Z.-]+\b)"),
    ("user", rf"{_NAME}(?=(?::[\w.-]+)?:[d-][rwxt-]{{9}})"),
    ("queue", rf"(?i:queue(?:name)?)(?:=| ?: )['\"]?{_NAME}"),
    ("queue", r"(?<![\w.-])(root(?:\.[\w-]+)+)"),
    ("host", rf"{_NAME}/(?:[0-9]{{1,3}}\.){{3}}[0-9]"),
    ("host", rf"\b(?i:to|on|at|from|host|node|server):? {_NAME}:[0-9]{{4,5}}\b"),
    ("host", rf"\bon (?:host|node): {_NAME}(?![\w-])"),
    ("host", rf"(?:UnknownHostException: |(?i:host(?:name)?)=){_NAME}(?![\w.-]| \w)"),
)


@cache
def _load_public_words() -> frozenset[str]:
    text = files(__package__).joinpath("public_words.txt").read_text("utf-8")
    return frozenset(re.sub(r"#.*", "", text).split())


def _is_standard(name: str) -> bool:
    """Return True if `name` is empty, a standard name or a YARN id."""
    return name.lower() in _STANDARD_NAMES or not name or bool(re.fullmatch(_ID, name))


def _copy_case(alias: str, original: str) -> str:
    """Return `alias` in the letter case of `original`, since a mismatch in case may be the incident."""
    if original == original.lower():
        return alias
    return alias.upper() if original.isupper() else alias.capitalize()


@lru_cache(maxsize=4096)
def _parse_ip(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None


class AliasTable:
    """Assigns aliases such as `user1` and `host2.example`. A name always gets the same alias."""

    def __init__(self) -> None:
        # By lower-case name. Those in `_known_names` are renamed in free text even if they are public words.
        self._known_names: dict[str, str] = {}
        self._word_aliases: dict[str, str] = {}
        self._exact_aliases: dict[str, str] = {}
        self._counts: Counter[NameKind] = Counter()
        self._rename_text_cached = lru_cache(maxsize=4096)(lambda text, name_count: self._rename_text(text))

    def _create_alias(self, kind: NameKind) -> str:
        self._counts[kind] += 1
        return f"{kind}{self._counts[kind]}"

    def _match_case(self, alias: str, name: str) -> str:
        """Return the spelling of `alias` for this spelling of `name`. Distinct spellings stay distinct."""
        spelling = _copy_case(alias, name)
        while self._exact_aliases.setdefault(spelling, name) != name:
            spelling += "x"
        return spelling

    def _rename_word(self, kind: NameKind, word: str) -> str:
        key = word.lower()
        if key not in self._word_aliases:
            self._word_aliases[key] = self._create_alias(kind) + ("" if word.isascii() else "é")
        return self._match_case(self._word_aliases[key], word)

    def rename_identifier(self, kind: NameKind, name: str) -> str:
        """Rename one user, queue, rack or label, here and in free text."""
        if _is_standard(name) or (name.isdigit() and (kind != "user" or len(name) < 4)):
            return name
        alias = self._rename_word(kind, name)
        self._known_names.setdefault(name.lower(), self._word_aliases[name.lower()])
        return alias

    def rename_identifiers(self, kind: NameKind, expression: str) -> str:
        """Rename each name in an ACL, a queue or rack path, or a label expression."""
        pattern = r"[^\s,*]+" if kind == "user" else r"[^\s,./*&|]+"
        return re.sub(pattern, lambda name: self.rename_identifier(kind, name[0]), expression)

    def rename_parts(self, name: str) -> str:
        """Rename the words of `name`, and keep its punctuation, numbers and file type."""
        return _NAME_PART.sub(
            lambda part: (
                part[0]
                if _is_standard(part[0]) or (part[0].isdigit() and part[0] not in self._known_names)
                else self._rename_word("name", part[0])
            ),
            name,
        )

    def rename_path(self, path: str) -> str:
        """Rename a resource's path, and its last component in free text."""
        file_name = path.rpartition("/")[2].lower()
        if not re.fullmatch(r"[a-z]{0,4}", file_name):  # in a sentence, a short one is an ordinary word
            self._known_names.setdefault(file_name, self.rename_parts(file_name))
        return self.rename_parts(path)

    def rename_address(self, address: str) -> str:
        """Rename the host of `host`, `host:port` or `[host]:port`."""
        match = re.fullmatch(r"\[(.*)\](:[0-9]+)?|([^:]*)(:[0-9]+)?|(.*)", address, re.DOTALL)
        assert match
        host, port = match[1] or match[3] or match[5] or "", match[2] or match[4] or ""
        key, ip = host.lower(), _parse_ip(host)
        if key in ("", "*", "localhost") or (ip and (ip.is_loopback or ip.is_unspecified)):
            return address
        if key not in self._known_names:
            alias = self._create_alias("host")
            self._known_names[key] = f"{alias}.example"
            if not ip:
                self._known_names.setdefault(key.partition(".")[0], alias)
        return self._match_case(self._known_names[key], host) + port

    def add_application_name(self, name: str) -> None:
        """Register the application's `name`, so that it is renamed in free text."""
        if self._known_names.get(name.lower()) != "application1":
            self._known_names[name.lower()] = "application1"
            self._rename_text_cached.cache_clear()

    def rename_text(self, text: str) -> str:
        """Rename every word of the free `text` that is not public."""
        return self._rename_text_cached(text, len(self._known_names))  # a new name may change the result

    def _rename_text(self, text: str) -> str:
        for kind, pattern in _NAME_CONTEXTS:
            for name in re.findall(pattern, text):
                if kind == "host":
                    self.rename_address(name)
                elif name not in ("null", "user"):
                    self.rename_identifiers(kind, name)
        return _TEXT_TOKEN.sub(self._rename_token, text)

    def _rename_token(self, token: re.Match[str]) -> str:
        """Rename one match of `_TEXT_TOKEN`."""
        if token["code"]:
            return token[0]
        if token["scheme"]:
            scheme, host = self._rename_segment(token["scheme"]), self.rename_address(token["authority"])
            return f"{scheme}://{host}{self.rename_parts(token['rest'])}"
        if token["ip"] and _parse_ip(token[0]):
            return self.rename_address(token[0])
        if token["realm"]:
            return "@EXAMPLE"
        if not token["word"]:
            return self.rename_parts(token[0])
        word = token[0]
        if "." not in word or word.lower() in self._known_names or self._is_public(word):
            return self._rename_segment(word)
        return self._rename_dotted_name(word)

    def _rename_dotted_name(self, name: str) -> str:
        """Rename a domain, a configuration property, a class name or a file name."""
        segments = name.split(".")
        if _DOMAIN.fullmatch(name):
            return self.rename_address(name)
        if _PROPERTY.match(name):
            rest = re.sub(r"[^._-]+", lambda part: self._rename_segment(part[0]), ".".join(segments[1:]))
            return f"{segments[0]}.{rest}"
        if len(segments) == 2 and segments[1].istitle():  # two sentences with no space between them
            return ".".join(map(self._rename_segment, segments))
        if segments[-1].endswith(("Exception", "Error")):
            return f"{self.rename_parts('.'.join(segments[:-1]))}.{self._rename_segment(segments[-1])}"
        return self.rename_parts(name)

    def _rename_segment(self, word: str) -> str:
        """Rename one `word` of free text, unless it is public and is not a known name."""
        if alias := self._known_names.get(word.lower()):
            return self._match_case(alias, word)
        if self._is_public(word):
            return word
        parts = _CAMEL_CASE_PART.findall(word)
        if len(parts) > 1 and parts[-1] in ("Exception", "Error"):
            return "".join(map(self._rename_segment, parts))
        return self._rename_word("name", word)

    def _is_public(self, word: str) -> bool:
        """Return True for a number, an id, a listed word, or a CamelCase name or CONSTANT of listed words."""
        public_words = _load_public_words()
        if not word or word.lower() in public_words or _PUBLIC_VALUE.fullmatch(word):
            return True
        parts = word.split("_") if word.isupper() else _CAMEL_CASE_PART.findall(word)
        return all(part.lower() in public_words or re.fullmatch("[A-Za-z]", part) for part in parts)
