"""The tables of secret fields. They name messages without a package, so that they apply to every era."""

from collections.abc import Callable

from yarnsniff.schema.text_masking.commands import MASK, mask_command, mask_commands
from yarnsniff.schema.text_masking.free_text import is_secret_name, mask_text

__all__ = ["MASK", "is_secret_name", "mask_command", "mask_commands", "mask_text", "mask_variable"]


def _parse_field_table(table: str) -> frozenset[tuple[str, str]]:
    """Parse lines of `Message field...` into (message, field) pairs."""
    rows = (line.split() for line in table.strip().splitlines())
    return frozenset((message, field) for message, *fields in rows for field in fields)


# Only these bytes fields are shown. Any other is masked, whether or not SECRET_BYTES lists it.
PUBLIC_BYTES = _parse_field_table("""
    BatchedListingKeyProto checksum startAfter
    BlockECReconstructionInfoProto excludeReconstructedIndices liveBlockIndices
    BlockTokenIdentifierProto identifier
    BlockWithLocationsProto indices
    ContainerToken identifier
    ContainerTokenProto identifier
    CreatedListEntry name
    DataTransferTraceInfoProto spanContext
    DelegationTokenProto identifier
    DirectoryDiff name
    FileDiff name
    FileStatusProto ec_data
    GetBatchedListingRequestProto startAfter
    GetBatchedListingResponseProto startAfter
    GetHdfsBlockLocationsResponseProto volumeIds
    GetListingRequestProto startAfter
    HdfsFileStatusProto path symlink
    INode name
    INodeReference name
    INodeSymlink target
    LocatedBlockProto blockIndices
    OpBlockChecksumResponseProto blockChecksum md5
    RPCTraceInfoProto spanContext
    RecoveringBlockProto blockIndices
    RpcRequestHeaderProto clientId routerFederatedState
    RpcResponseHeaderProto clientId routerFederatedState
    SaslAuth challenge
    SnapshotDiffReportCursorProto startPath
    SnapshotDiffReportEntryProto fullpath targetPath
    SnapshotDiffReportListingEntryProto fullpath targetPath
    SnapshotStatusProto parent_fullpath
    SnapshottableDirectoryStatusProto parent_fullpath
    StorageBlockReportProto blocksBuffers
    SubClusterPolicyConfigurationProto params
    TokenProto identifier
""")

# Keys and passwords, and blobs that may hold them: Credentials, configuration, edit logs, whole bodies.
SECRET_BYTES = _parse_field_table("""
    ApplicationAttemptStateDataProto app_attempt_tokens
    BlockKeyProto keyBytes
    BlockTokenIdentifierProto password
    BlockTokenSecretProto handshakeSecret
    CipherOptionProto inIv inKey outIv outKey
    ContainerLaunchContextProto container_tokens tokens tokens_conf
    ContainerManagerApplicationProto credentials
    ContainerTokenProto password
    CredentialsKVProto secret
    DAGPlan credentials_binary
    DataEncryptionKeyProto encryptionKey nonce
    DataTransferEncryptorMessageProto payload
    DelegationKey key
    DelegationTokenProto password
    EventProto contents
    FileEncryptionInfoProto iv key
    FileStatusProto encryption_data
    GetJournaledEditsResponseProto editLog
    HadoopRpcRequestProto request
    HandshakeSecretProto secret
    JournalRequestProto records
    MasterKeyProto bytes
    PerFileEncryptionInfoProto iv key
    ProtoSpecificRpcRequest request_proto
    ProtoSpecificRpcResponse response_proto
    ProvidedStorageLocationProto nonce
    RPCCallerContextProto signature
    RegisterApplicationMasterResponseProto client_to_am_token_master_key
    RegistrationResponseProto secret_key
    RouterMasterKeyProto key_bytes
    RpcRequestHeaderProto authorizationHeader
    RpcSaslProto token
    StringBytesMapProto value
    SystemCredentialsForAppsProto credentialsForApp
    TezEntityDescriptorProto history_text
    TezUserPayloadProto user_payload
    TokenProto password
    XAttrCompactProto value
    XAttrProto value
""")

# A string field is also masked entirely if its name is password-like, such as client_token.
SECRET_STRINGS = _parse_field_table("""
    CallerContextProto blob
    DAGPlan dag_info
    GetReconfigurationStatusConfigChangeProto newValue oldValue
    PlanTaskConfiguration javaOpts
    URL userInfo
    URLProto userInfo
""")

COMMAND_FIELDS = _parse_field_table("""
    ApplicationSubmissionContext command
    ApplicationSubmissionContextProto command
    ContainerLaunchContext command
    ContainerLaunchContextProto command
""")

ENVIRONMENTS = _parse_field_table("""
    ApplicationSubmissionContext environment
    ApplicationSubmissionContextProto environment
    ContainerLaunchContext env
    ContainerLaunchContextProto env environment
    PlanTaskConfiguration environmentSetting
""")

# Maps in which every value is masked. In other maps, only the values of password-like keys are.
SECRET_MAPS = _parse_field_table("""
    AddSpanReceiverRequestProto config
    ConfigurationProto confKeyValues
    NodePublishVolumeRequest publish_context secrets volume_context
""")
KEY_VALUE_FIELD_NAMES = (("key", "value"), ("name", "value"))

HADOOP_VARIABLES = frozenset(
    """
    AM_CONTAINER_ID APPLICATION_WEB_PROXY_BASE APP_SUBMIT_TIME_ENV CLASSPATH CLASSPATH_PREPEND_DISTCACHE
    CONTAINER_ID DISTRIBUTEDSHELLSCRIPTLEN DISTRIBUTEDSHELLSCRIPTLOCATION DISTRIBUTEDSHELLSCRIPTTIMESTAMP
    HADOOP_CLASSPATH HADOOP_COMMON_HOME HADOOP_CONF_DIR HADOOP_HDFS_HOME HADOOP_HOME HADOOP_MAPRED_HOME
    HADOOP_ROOT_LOGGER HADOOP_TOKEN_FILE_LOCATION HADOOP_USER_NAME HADOOP_YARN_HOME HOME JAVA_HOME LANG
    LD_LIBRARY_PATH LOCAL_DIRS LOCAL_USER_DIRS LOGNAME LOG_DIRS MALLOC_ARENA_MAX MAX_APP_ATTEMPTS NM_HOST
    NM_HTTP_PORT NM_PORT PATH SHELL STDERR_LOGFILE_ENV STDOUT_LOGFILE_ENV TZ USER
    YARN_CONTAINER_RUNTIME_DOCKER_IMAGE YARN_CONTAINER_RUNTIME_TYPE YARN_HOME YARN_SHELL_ID
    """.split()  # noqa: SIM905
)


def is_public_bytes_field(message: str, field: str) -> bool:
    """Return True if the bytes field `field` of `message` is shown without `--show-secrets`."""
    return (message, field) in PUBLIC_BYTES


def mask_value(text: str) -> str:
    """Return `MASK`, or `text` if it is empty. Emptiness is not secret, and may be the cause of a failure."""
    return text and MASK


def get_text_masker(message: str, field: str) -> Callable[[str], str]:
    """Return the function that masks the string field `field` of `message`."""
    return mask_value if (message, field) in SECRET_STRINGS or is_secret_name(field) else mask_text


def get_key_value_masker(message: str, field: str) -> Callable[[str, str], str]:
    """Return a function from a key and a value of the map `field` to the masked value."""
    if (message, field) in ENVIRONMENTS:
        return mask_variable
    if (message, field) in SECRET_MAPS:
        return lambda key, value: mask_value(value)
    return lambda key, value: mask_value(value) if is_secret_name(key) else mask_text(value)


def mask_variable(name: str, value: str) -> str:
    """Mask the environment variable `name`: as free text if Hadoop defines it, and otherwise entirely."""
    return mask_text(value) if name in HADOOP_VARIABLES else mask_value(value)
