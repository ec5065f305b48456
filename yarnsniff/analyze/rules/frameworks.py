"""The exit codes, launch commands and settings of the frameworks that run on YARN."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from yarnsniff.lru_dict import LruDict
from yarnsniff.yarn.events import ApplicationReported, ApplicationSubmitted, Event, LaunchRequested
from yarnsniff.yarn.exit_status import SignalExitStatus
from yarnsniff.yarn.ids import get_application_id

_MAX_TRACKED_COUNT = 20_000


class ExitMeaning(NamedTuple):
    description: str
    advice: str = ""
    is_out_of_heap: bool = False
    is_caused_by_workers: bool = False


class Process(NamedTuple):
    """A framework's ApplicationMaster, or its worker: the process in each of its other containers."""

    name: str
    main_class: str  # a regular expression, searched in the launch command
    heap_setting: str
    overhead_setting: str  # for memory outside the heap
    exits: Mapping[int, ExitMeaning] = {}


class Framework(NamedTuple):
    application_type: str  # as it is submitted, in upper case
    am: Process
    worker: Process
    task_failure: str  # a regular expression for diagnostics in which the AM relays a worker's error
    registration_timeout: float = 60.0  # seconds in state ACCEPTED that a healthy start can take
    is_elastic: bool = True  # it makes progress with fewer workers than it requests
    default_worker_flags: str = ""  # assumed if the launch command shows none

    def find_failed_process(self, diagnostics: str) -> Process:
        """Return the process that threw the error in the AM's `diagnostics`."""
        return self.worker if re.search(self.task_failure, diagnostics) else self.am


_OUT_OF_HEAP = ExitMeaning("an OutOfMemoryError reached the uncaught exception handler", is_out_of_heap=True)

# From ApplicationMaster, SparkExitCode, ExecutorExitCode and YarnSparkHadoopUtil.
SPARK = Framework(
    "SPARK",
    Process(
        "Spark AM",
        r"spark\.deploy\.yarn\.(ApplicationMaster|ExecutorLauncher)",
        "spark.driver.memory (client mode: spark.yarn.am.memory)",
        "spark.driver.memoryOverhead (client mode: spark.yarn.am.memoryOverhead)",
        {
            10: ExitMeaning("an uncaught exception"),
            11: ExitMeaning(
                "too many executors failed, or every node is excluded",
                "Find the first executor that failed in `yarn logs -applicationId {application}`.",
                is_caused_by_workers=True,
            ),
            12: ExitMeaning("its calls to the ResourceManager kept failing"),
            13: ExitMeaning(
                "no SparkContext was initialized for YARN",
                "Check that the driver sets no master such as local[*], and creates its SparkContext within"
                " spark.yarn.am.waitTime. Read {logs}.",
            ),
            14: ExitMeaning("a security error"),
            15: ExitMeaning("the application's code threw an exception"),
            16: ExitMeaning("it was shut down before the application's code had finished"),
            17: ExitMeaning("the driver disconnected"),
            52: _OUT_OF_HEAP,
        },
    ),
    Process(
        "Spark executor",
        r"CoarseGrainedExecutorBackend",
        "spark.executor.memory",
        "spark.executor.memoryOverhead",
        {
            50: ExitMeaning("an uncaught exception"),
            51: ExitMeaning("an uncaught exception, which could not be logged"),
            52: _OUT_OF_HEAP,
            53: ExitMeaning(
                "it could not create a local directory",
                "Check the space and the permissions of yarn.nodemanager.local-dirs on that node.",
            ),
            56: ExitMeaning(
                "its heartbeats did not reach the driver",
                "Look for long GC pauses in the driver, and check spark.executor.heartbeat.maxFailures.",
            ),
        },
    ),
    task_failure=r"Lost task \d",
    registration_timeout=120.0,  # the AM registers after the SparkContext, for which it waits 100 s
    default_worker_flags="-XX:OnOutOfMemoryError='kill %p'",
)

# From ClusterEntrypoint, ApplicationStatus and FatalExitExceptionHandler. A status is the code modulo 256.
_FLINK_FATAL_EXIT = {-17 % 256: ExitMeaning("a fatal error in one of its threads, or a shutdown that hung")}
FLINK = Framework(
    "APACHE FLINK",
    Process(
        "Flink JobManager",
        r"flink\.yarn\.entrypoint\.",
        "jobmanager.memory.process.size",
        "jobmanager.memory.jvm-overhead.fraction, .min and .max",
        {
            1: ExitMeaning("it failed to start"),
            2: ExitMeaning("a failure while it ran"),
            1443 % 256: ExitMeaning(
                "the application failed",
                "Flink writes the cause to jobmanager.log, which YARN does not send: read {logs}.",
            ),
            1445 % 256: ExitMeaning("the application's status is unknown"),
            **_FLINK_FATAL_EXIT,
        },
    ),
    Process(
        "Flink TaskManager",
        r"flink\.yarn\.YarnTaskExecutorRunner",
        "taskmanager.memory.process.size",
        "taskmanager.memory.task.off-heap.size or taskmanager.memory.jvm-overhead.fraction",
        {31: ExitMeaning("it failed to initialize"), **_FLINK_FATAL_EXIT},
    ),
    task_failure=r"Recovery is suppressed by",
    is_elastic=False,
)

# Tez defines no exit codes of its own.
TEZ = Framework(
    "TEZ",
    Process(
        "Tez AM", r"tez\.dag\.app\.DAGAppMaster", "tez.am.resource.memory.mb", "tez.am.resource.memory.mb"
    ),
    Process(
        "Tez task",
        r"tez\.runtime\.task\.TezChild",
        "tez.task.resource.memory.mb (Hive: hive.tez.container.size)",
        "tez.task.resource.memory.mb (Hive: hive.tez.container.size)",
    ),
    task_failure=r"TaskAttempt \d+ failed",
)

# From org.apache.hadoop.mapred.Task.
MAPREDUCE = Framework(
    "MAPREDUCE",
    Process(
        "MapReduce AM",
        r"mapreduce\.v2\.app\.MRAppMaster",
        "-Xmx in yarn.app.mapreduce.am.command-opts, and yarn.app.mapreduce.am.resource.mb",
        "yarn.app.mapreduce.am.resource.mb",
    ),
    Process(
        "MapReduce task",
        r"mapred\.YarnChild",
        "mapreduce.map.memory.mb or mapreduce.reduce.memory.mb, and any -Xmx in their java.opts",
        "mapreduce.map.memory.mb or mapreduce.reduce.memory.mb",
        {
            65: ExitMeaning("its status updates did not reach the AM"),
            66: ExitMeaning("the AM no longer knows the task"),
            67: ExitMeaning("it could not tell the AM that its commit is pending"),
            68: ExitMeaning("it could not ask the AM whether to commit"),
        },
    ),
    task_failure=r"Task failed task_",
)

FRAMEWORKS = {framework.application_type: framework for framework in (SPARK, FLINK, TEZ, MAPREDUCE)}

# The JVM flags that end a process on an OutOfMemoryError, and the exit status that results.
_OUT_OF_MEMORY_FLAGS = (
    (r"-XX:OnOutOfMemoryError=\W{0,3}kill -(9|KILL) %p['\"]?", SignalExitStatus.SIGKILL),
    (r"-XX:OnOutOfMemoryError=\W{0,3}kill %p['\"]?", SignalExitStatus.SIGTERM),
    (r"-XX:\+CrashOnOutOfMemoryError", SignalExitStatus.SIGABRT),
    (r"-XX:\+ExitOnOutOfMemoryError", 3),
)


class Launch(NamedTuple):
    """What a container's command shows."""

    is_am: bool = False
    executor_id: str | None = None
    max_heap: str | None = None  # such as -Xmx512m
    out_of_memory_flag: str | None = None
    out_of_memory_status: int | None = None  # the exit status that this flag causes


def _parse_launch(command: str, framework: Framework | None) -> Launch:
    executor = re.search(r"--executor-id (\d{1,9})\b", command)
    heap_flags = re.findall(r"-Xmx\d{1,15}[kmgtKMGT]?", command)  # the JVM uses the last one
    is_am = bool(framework and re.search(framework.am.main_class, command))
    launch = Launch(is_am, executor and executor[1], heap_flags[-1] if heap_flags else None)
    return apply_out_of_memory_flag(launch, command)


def apply_out_of_memory_flag(launch: Launch, command: str) -> Launch:
    """Return `launch` with the flag in `command` that ends the JVM on an OutOfMemoryError, if any."""
    for pattern, status in _OUT_OF_MEMORY_FLAGS:
        if flag := re.search(pattern, command):
            return launch._replace(out_of_memory_flag=flag[0], out_of_memory_status=status)
    return launch


class FrameworkTracker:
    """Identifies each application's framework, by its type or by the main class of a container."""

    def __init__(self) -> None:
        self._frameworks = LruDict[str | None, Framework](_MAX_TRACKED_COUNT)  # by application
        self._launches = LruDict[str | None, Launch](_MAX_TRACKED_COUNT)  # by container

    def get_framework(self, application_id: str | None) -> Framework | None:
        return self._frameworks.get(application_id)

    def get_launch(self, container_id: str | None) -> Launch | None:
        return self._launches.get(container_id)

    def apply_event(self, event: Event, _call: object) -> None:
        match event:
            case ApplicationSubmitted():
                self._set_type(event.application_id, event.application_type)
            case ApplicationReported():
                self._set_type(event.report.application_id, event.report.application_type)
            case LaunchRequested():
                application_id = get_application_id(event.container_id)
                for name, framework in FRAMEWORKS.items():
                    if re.search(f"{framework.am.main_class}|{framework.worker.main_class}", event.command):
                        self._set_type(application_id, name)
                launch = _parse_launch(event.command, self.get_framework(application_id))
                self._launches.put(event.container_id, launch)

    def _set_type(self, application_id: str | None, application_type: str) -> None:
        if application_id and (framework := FRAMEWORKS.get(application_type.upper())):
            self._frameworks.put(application_id, framework)
