"""The texts follow ContainerLaunch, LinuxContainerExecutor, container-executor and the JVM's launcher."""

import pytest

from yarnsniff.analyze.formatting import summarize_diagnostics

TIME = "[2027-01-07 07:19:40.640]"
BANNER = f"{TIME}Exception from container-launch.\nContainer id: container_1_0001_01_000002\nExit code: 1\n"
TAIL = (
    f"{TIME}Container exited with a non-zero exit code 1. Error file: prelaunch.err.\n"
    "Last 4096 bytes of prelaunch.err :\nLast 4096 bytes of stderr :\n"
)
EXECUTOR_BANNER = (
    "main : command provided 0\nmain : run as user is alice\nmain : requested yarn user is alice\n"
)
FRAME = "\tat a.B.c(B.java:1)\n"


@pytest.mark.parametrize(
    ("diagnostics", "expected"),
    [
        (
            "Application application_1_0001 initialization failed (exitCode=255) with output: "
            f"{EXECUTOR_BANNER}User alice not found\n",
            "User alice not found",
        ),
        (
            f"{BANNER}Exception message: Launch container failed\n"
            f"Shell output: {EXECUTOR_BANNER}Getting exit code file...\nCreating script paths...\n"
            f"Writing pid file...\nLaunching container...\n\n{TAIL}bash: Rscript: command not found\n",
            "bash: Rscript: command not found",
        ),
        (
            f"{BANNER}{TIME}Diagnostic message from attempt : \n{TAIL}disk quota exceeded\n",
            "disk quota exceeded",
        ),
        (f"{BANNER}{TAIL}<masked>\n\n{TAIL}<masked>\n", ""),
        (f"{BANNER}{TAIL}27/01/07 07:19:40 INFO Shutdown: done\n", ""),
        (
            f"{BANNER}{TAIL}Unrecognized VM option 'X'\nError: Could not create the Java Virtual Machine.\n"
            "Error: A fatal exception has occurred. Program will exit.\n",
            "Unrecognized VM option 'X'",
        ),
        (
            f"{BANNER}{TAIL}Error: Could not find or load main class org.example.Main\n"
            "Caused by: java.lang.ClassNotFoundException: org.example.Main\n",
            "Error: Could not find or load main class org.example.Main",
        ),
        (
            f"{BANNER}{TAIL}27/01/07 07:19:40 WARN Client: retrying\n"
            f"java.net.ConnectException: refused\n{FRAME}"
            f'Exception in thread "main" java.lang.RuntimeException: job failed\n{FRAME}'
            f"Caused by: java.io.IOException: bad block\n{FRAME}"
            f"27/01/07 07:19:41 ERROR Hook: failed\njava.lang.InterruptedException: sleep\n{FRAME}",
            "IOException: bad block",
        ),
        (
            f'{BANNER}{TAIL}Traceback (most recent call last):\n  File "a.py", line 1, in <module>\n'
            "    import pandas\nModuleNotFoundError: No module named 'pandas'\n",
            "ModuleNotFoundError: No module named 'pandas'",
        ),
        (
            f"User class threw exception: a.SparkException: Job aborted{' at stage 1' * 30}:"
            f" java.lang.NumberFormatException: N/A\n{FRAME}"
            "Caused by: java.lang.NumberFormatException: N/A\n",
            "NumberFormatException: N/A",
        ),
    ],
)
def test_summarize_diagnostics_returns_cause_below_banners(diagnostics, expected):
    assert summarize_diagnostics(diagnostics) == expected
