"""Masks command lines. They can contain anything, so only words that are known to be harmless are shown."""

import re
from collections.abc import Sequence

MASK = "<masked>"

# A quote that is never closed takes the rest of the text.
WORD = r"""(?s)(?:[^\s'"\\]+|\\.?|'[^']*'?|"(?:[^"\\]+|\\.?)*"?)+"""
CLOSED = r"""(?s)(?:[^'"\\]++|\\.|'[^']*+'|"(?:[^"\\]++|\\.)*+")*+"""
QUOTED = r"""(?s)\\(.)|'([^']*)'|"((?:[^"\\]|\\.)*)\""""
PROGRAM = r"""["']?[\w./${}%+][\w./${}%+-]*["']?"""
WRAPPER = r"(.*/)?(bash|sh|env|exec|nice|setsid)"
ASSIGNMENT = r"([A-Z_][A-Z0-9_]*=)[^=].*"
MAIN_CLASS = r"""["']?([a-z][a-z0-9_]*\.){2,}[A-Z][\w$]*["']?"""
PROPERTY = r"""(?s)["']?(-D[a-z][\w-]*(?:\.[\w-]+)+=).*"""
HARMLESS = "|".join(
    [
        r"-X(mx|ms|mn|ss)[0-9.]+[A-Za-z]{0,3}|-javaagent:[\w./-]+\.jar",  # also with an invalid unit
        r"-XX:[+-][A-Za-z0-9]+|-XX:[A-Za-z0-9]+=[0-9.]+[kmgtKMGT]?|-verbose:(gc|class)|-ea",
        r"-XX:OnOutOfMemoryError='?kill(( -9)? %p)?|%p",  # a process dump has no quotes
        r"--add-(opens|exports)=[\w./]+=ALL-UNNAMED|--add-modules=(jdk|java)\.[a-z.,]+",
        r"--enable-native-access=ALL-UNNAMED|--(sun-misc-unsafe-memory-access|illegal-access)=[a-z]{4,6}",
        r"-D[a-z][\w-]*(\.[\w-]+)+=(true|false)",
        r"-D[a-z][\w.-]*\.(port|size|min|max|memory|cores|off-heap)=[0-9.]+[kmgtKMGT]?[bB]?",
        r"-server|-cp|-classpath|-jar|<ADD_OPENS>|&&|\|\|?|;|[12]?>>?|2>&1",
        r"([12]?>>?)?<LOG_DIR>(/[\w.]+)?",
        r"-D(hadoop\.root\.log(ger|file)|hadoop\.metrics\.log\.level|log4j\.configuration|java\.io\.tmpdir"
        r"|java\.net\.preferIPv4Stack|yarn\.app\.container\.log\.(dir|filesize)"
        r"|spark\.yarn\.app\.container\.log\.dir|tez\.root\.logger|log\.file|file\.encoding|user\.timezone"
        r"|log4j2?\.configurat(ionFile|orClass)|logback\.configurationFile|io\.netty\.allocator\.type)=[\w.,/:${}<>-]*",
    ]
)
# Options of Spark's, Flink's and DistributedShell's main classes, with the form of a harmless value.
_NUMBER, _NAME, _PATH = r"[0-9]{1,9}", r"[\w.$-]+", r"(file:|local:|hdfs:)?[\w.,/{}$-]+"
FRAMEWORK_OPTIONS = {
    "--driver-url": r"spark://CoarseGrainedScheduler@[\w.\[\]:-]+",
    "--arg": r"[\w.-]+:[0-9]{2,5}",  # the driver's address, in client mode
    "-D": r"(task|job)manager\.[\w.-]+=[0-9.]+[a-z]{0,2}",
    **dict.fromkeys(["--class", "--hostname", "--app-id", "--appname", "--container_type"], _NAME),
    **dict.fromkeys(["--executor-id", "--cores", "--resourceProfileId", "--priority"], _NUMBER),
    **dict.fromkeys(["--container_memory", "--container_vcores", "--num_containers"], _NUMBER),
    **dict.fromkeys(["--jar", "--primary-py-file", "--primary-r-file", "--user-class-path"], _PATH),
    **dict.fromkeys(["--properties-file", "--dist-cache-conf", "--configDir", "--homedir"], _PATH),
}
FRAMEWORK_CLASS = r"org\.apache\.(spark|flink|tez|hadoop)\..*"


def mask_command(line: str) -> str:
    return mask_commands([line])[0]


def mask_commands(parts: Sequence[str]) -> list[str]:
    """Mask the `parts` of one command. The NodeManager joins them with spaces, so they share one program."""
    masker = CommandMasker()
    return [masker.mask_part(part) for part in parts]


def unquote_word(word: str) -> str:
    """Returns the argument that a shell passes for `word`."""
    return re.sub(QUOTED, lambda match: match[1] or match[2] or match[3] or "", word)


class CommandMasker:
    """Masks the parts of one command in order, and records its programs and its masked words."""

    def __init__(self) -> None:
        self.programs: list[str] = []
        self.masked_words: list[str] = []
        self._expected = "program"
        self._previous_word = ""

    def mask_part(self, part: str) -> str:
        shown: list[str] = []
        for word in re.findall(WORD, part):
            text = self._mask_word(word)
            self._previous_word = word
            if text != word:
                self.masked_words.append(
                    word.strip("'\"").removeprefix(text.removesuffix(MASK)) if text != MASK else word
                )
            if text != MASK or shown[-1:] != [MASK]:
                shown.append(text)
        return " ".join(shown)

    def _mask_word(self, word: str) -> str:
        if self._expected == "nothing" or not re.fullmatch(CLOSED, word):
            self._expected = "nothing"
            return MASK
        if self._expected == "program":
            return self._mask_program(word)
        bare_word = word.strip("'\"")
        if re.fullmatch(HARMLESS, bare_word):
            return word
        if self._expected == "options":
            value_pattern = FRAMEWORK_OPTIONS.get(self._previous_word)
            is_harmless = word in FRAMEWORK_OPTIONS or (
                value_pattern and re.fullmatch(value_pattern, bare_word)
            )
            return word if is_harmless else MASK
        if self._expected == "class" and re.fullmatch(MAIN_CLASS, word):
            self._expected = "options" if re.fullmatch(FRAMEWORK_CLASS, bare_word) else "arguments"
            return word
        if self._expected == "class" and (match := re.fullmatch(PROPERTY, word)):
            return match[1] + MASK
        if (
            bare_word.startswith("--")
            and "=" not in word
            and not bare_word.startswith(("--add-", "--enable-"))
        ):
            self._expected = "arguments"
        return MASK

    def _mask_program(self, word: str) -> str:
        if match := re.fullmatch(ASSIGNMENT, word):
            return match[1] + MASK
        if word == "-c" or re.fullmatch(WRAPPER, word):
            return word
        self._expected = "class" if word.rstrip("'\"").endswith("java") else "arguments"
        if re.fullmatch(PROGRAM, word):
            self.programs.append(word.strip("'\""))
            return word
        if self._previous_word == "-c":  # a quoted script, whose first word is its program
            self.programs += re.findall(r"\A['\"]([\w./-]+)\s", word)
        return MASK
