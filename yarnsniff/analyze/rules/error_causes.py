"""The table that maps Hadoop's exceptions and error messages to finding types."""

from yarnsniff.analyze.findings import FindingType, Severity
from yarnsniff.analyze.rules.rule import CausePattern

ASK_REFUSED = FindingType(
    "ask-refused",
    Severity.ERROR,
    "Resource request rejected",
    "Request less, or raise yarn.scheduler.maximum-allocation-mb or -vcores, or the queue's own maximum.",
)
WRONG_PORT = FindingType(
    "wrong-port",
    Severity.ERROR,
    "Wrong port",
    "Check the address: by default 8032 is for clients, 8030 AMs, 8031 nodes, 8033 admins, 8088 the web.",
)
WRONG_VERSION = FindingType(
    "wrong-version",
    Severity.ERROR,
    "Version mismatch",
    "Compare the Hadoop jars on the client's class path with the cluster's release.",
)
WRONG_AUTHENTICATION = FindingType(
    "wrong-authentication",
    Severity.ERROR,
    "Authentication failed",
    "Check the client's hadoop.security.authentication and its ticket (klist); an AM needs its AMRM token.",
)
INVALID_TOKEN = FindingType(
    "invalid-token",
    Severity.ERROR,
    "Token expired or unknown",
    "Check that the token's renewer runs, that it was not cancelled, and that the hosts' clocks agree.",
)
PERMISSION_DENIED = FindingType(
    "not-allowed",
    Severity.ERROR,
    "Permission denied",
    "Check the ACLs of the queue and the application, and hadoop-policy.xml.",
)
AM_PROTOCOL_VIOLATION = FindingType(
    "am-out-of-step",
    Severity.ERROR,
    "AM protocol violation",
    "The AM must register again: routine after an RM restart or failover, otherwise a fault in the AM.",
)
STANDBY_RM = FindingType(
    "standby-rm",
    Severity.ERROR,
    "Standby ResourceManager",
    "Run `yarn rmadmin -getAllServiceState`, and give the client every id of yarn.resourcemanager.ha.rm-ids.",
)
SERVER_BUSY = FindingType(
    "server-busy",
    Severity.CRITICAL,
    "Server too busy",
    "Find the top callers with `yarnsniff stats --by client`; check its handler count and call queue.",
)
OVERSIZE_MESSAGE = FindingType(
    "oversize-message",
    Severity.ERROR,
    "Message too large",
    "Shrink it (see `yarnsniff stats --fields`), or raise ipc.maximum.data.length or .response.length.",
)
UNKNOWN_APPLICATION = FindingType(
    "unknown-application",
    Severity.WARNING,
    "Unknown application",
    "Check the id and the cluster. An RM evicts old applications, and all on a restart without recovery.",
)
SUBMISSION_REFUSED = FindingType(
    "submission-refused",
    Severity.ERROR,
    "Submission refused",
    "Check that the queue exists, is a running leaf and is below its application limit.",
)
SERVER_FAULT = FindingType(
    "server-fault",
    Severity.ERROR,
    "Internal server error",
    "Search Hadoop's JIRA for the top frame of the stack trace, which --json shows.",
)
CALL_FAILED = FindingType(
    "call-failed",
    Severity.WARNING,
    "Call failed",
    "Read the request with {read}, and the server's log at that time.",
)
START_REFUSED = CALL_FAILED._replace(
    name="start-refused", severity=Severity.ERROR, title="Container not started"
)
# These cover many causes, so their occurrences are grouped by normalized message.
GENERIC_FINDING_TYPES = (PERMISSION_DENIED, SUBMISSION_REFUSED, START_REFUSED, SERVER_FAULT, CALL_FAILED)

# Each pattern is searched in "METHOD ExceptionClass: message". The first row that matches wins.
ERROR_CAUSES = (
    CausePattern(r"^\S+ YARNFeatureNotEnabledException", None, "probes for a feature that is disabled"),
    CausePattern(
        r"Operation category \w+ is not supported in state", None, "calls that a standby NameNode rejected"
    ),
    CausePattern(
        r"^stopContainer.*is not handled by this NodeManager|was recently stopped",
        None,
        "calls about a container that had already stopped",
    ),
    CausePattern(
        r"Server (is )?too busy",
        SERVER_BUSY,
        "{server} rejected {operation} from {caller}: its call queue is full.",
    ),
    CausePattern(
        r"^\S+ StandbyException", STANDBY_RM, "{server} is a standby, and refused {operation} from {caller}."
    ),
    CausePattern(
        r"Unknown protocol",
        WRONG_PORT,
        "{caller} sent {operation} to {server}, which serves another protocol.",
    ),
    CausePattern(
        r"Unknown (rpc )?method|RpcNoSuchMethod|VersionMismatch|cannot communicate with client version",
        WRONG_VERSION,
        "{server} does not support {operation} from {caller}.",
    ),
    CausePattern(
        r"maximum configured RPC length|exceeds maximum data length|Protocol message was too large",
        OVERSIZE_MESSAGE,
        "{server} refused {operation} from {caller} for its size.",
    ),
    CausePattern(
        r"allocated by a previous RM",
        INVALID_TOKEN.with_advice(
            "The ResourceManager restarted after the grant: the AM must request a new container."
        ),
        "{server} refused {operation} from {caller}: its token is from before the ResourceManager restarted.",
    ),
    CausePattern(
        r"This token is expired",
        INVALID_TOKEN.with_advice(
            "Compare the clocks of the RM and the node; start containers soon after the grant."
        ),
        "{server} refused {operation} from {caller}: the container's token has expired.",
    ),
    CausePattern(
        r"not found in AMRMTokenSecretManager",
        INVALID_TOKEN.with_advice(
            "The attempt has ended or the RM lost its state: look for an AM process that outlived it."
        ),
        "{server} rejected the stale token of {caller}.",
    ),
    CausePattern(
        r"Invalid AMRMToken",
        INVALID_TOKEN.with_advice(
            "The RM has rolled its key: the AM must use the am_rm_token that allocate returns."
        ),
        "{server} rejected the outdated token of {caller}.",
    ),
    CausePattern(
        r"^\S+ InvalidToken|NMToken|[Tt]oken.{0,400}(expired|be found in cache)",
        INVALID_TOKEN,
        "{server} rejected the token of {caller}.",
    ),
    CausePattern(
        r"is not allowed to impersonate|Unauthorized connection for super-user",
        PERMISSION_DENIED.with_advice("Check hadoop.proxyuser.NAME.users, .groups and .hosts on the server."),
        "{server} refused to let {caller} act as a proxy for another user.",
    ),
    CausePattern(
        r"authentication is not enabled|Authentication is required|^\S+ (Sasl|GSS)Exception|GSS initiate"
        r"|DIGEST-MD5|cannot authenticate|[Kk]erberos",
        WRONG_AUTHENTICATION,
        "{caller} could not authenticate to {server} for {operation}.",
    ),
    CausePattern(
        r"AccessControlException|AuthorizationException|^(?!startContainer).*Unauthorized request",
        PERMISSION_DENIED,
        "{server} does not allow {operation} from {caller}.",
    ),
    CausePattern(
        r"^\S+ InvalidLabelResourceRequest|^\S+ InvalidResourceRequest.{0,300}label",
        ASK_REFUSED.with_advice("Check that the label exists, and the queue's accessible-node-labels."),
        "{caller} requested an unusable node label in {operation}.",
    ),
    CausePattern(
        r"greater than maximum allowed allocation|requested\w* (memory|virtual cores) < 0, or",
        ASK_REFUSED,
        "{caller} requested more than the maximum allocation in {operation}{amounts}.",
    ),
    CausePattern(
        r"^\S+ (InvalidResource\w*Request|InvalidContainerRelease|SchedulerInvalidReso)",
        ASK_REFUSED.with_advice("Read the request with {read}, and check the scheduler's limits."),
        "The scheduler refused {operation} from {caller}.",
    ),
    CausePattern(
        r"^\S+ ApplicationMasterNotRegistered|AM is not registered|allocate before registering",
        AM_PROTOCOL_VIOLATION,
        "The AM of {caller} called {operation} while it was not registered.",
    ),
    CausePattern(
        r"Invalid responseId",
        AM_PROTOCOL_VIOLATION.with_advice(
            "Each allocate must carry the last response's response_id: look for a second sender."
        ),
        "The AM of {caller} sent a wrong response id.",
    ),
    CausePattern(
        r"is already registered",
        AM_PROTOCOL_VIOLATION.with_advice(
            "Look for a second AM process, or a retry of a register whose response was lost."
        ),
        "The AM of {caller} registered twice.",
    ),
    CausePattern(
        r"in ApplicationMasterService cache|Application doesn't exist in cache",
        AM_PROTOCOL_VIOLATION.with_advice(
            "The attempt was killed, expired or lost in a restart: this AM must exit."
        ),
        "The AM of {caller} called {operation} after its attempt had ended.",
    ),
    CausePattern(
        r"^\S+ InvalidApplicationMasterRequest",
        AM_PROTOCOL_VIOLATION,
        "{server} refused {operation} from the AM of {caller}.",
    ),
    CausePattern(
        r"^\S+ ApplicationNotFoundException|an absent application",
        UNKNOWN_APPLICATION,
        "{server} does not know {caller}, which {client} named in {operation}.",
    ),
    CausePattern(
        r"^\S+ (NullPointer|IllegalState|ClassCast|ConcurrentModification|\w*IndexOutOfBounds|\w+Error:)",
        SERVER_FAULT,
        "{server} threw {exception} while handling {operation} from {caller}.",
    ),
    CausePattern(r"^submitApplication ", SUBMISSION_REFUSED, "{server} refused the submission of {caller}."),
    CausePattern(
        r"^startContainer.*The auxService:\S+ does not exist",
        START_REFUSED.with_advice(
            "Add the service to yarn.nodemanager.aux-services on every node, or stop using it"
            " (Spark: spark.shuffle.service.enabled=false)."
        ),
        "{server} refused {operation}: it lacks an auxiliary service that the container needs.",
    ),
    CausePattern(
        r"^startContainer",
        START_REFUSED,
        "{server} refused {operation} from {caller}.",
    ),
    CausePattern("", CALL_FAILED, "{server} responded to {operation} from {caller} with {exception}."),
)
