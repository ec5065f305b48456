"""The dissector's timeouts and size limits. Timeouts are in seconds of capture time."""

REORDERING_TIMEOUT = 1.0  # for a packet that the capture has out of order
RETRANSMISSION_TIMEOUT = 300.0  # for a packet that the receiver also lacks; TCP's maximum RTO is 120
LOST_RESPONSE_TIMEOUT = 10.0  # for a response that the capture has probably lost
RESPONSE_TIMEOUT = 3600.0
IDLE_CONNECTION_TIMEOUT = 2 * 3600.0
IDLE_NON_RPC_TIMEOUT = 120.0
CLOSED_CONNECTION_RETENTION = 120.0  # so that late duplicates of its packets do not repeat its calls
IDLE_CHECK_INTERVAL = 5.0

MAX_TCP_WINDOW = 32 << 20  # a segment further than this from its stream belongs to another connection
MAX_BUFFERED_BYTES_AT_START = 256 << 10
MAX_BUFFERED_BYTES_PER_STREAM = 32 << 20
MAX_BUFFERED_BYTES = 128 << 20
MAX_BACKLOG_BYTES = 32 << 20  # of possible legacy responses, in all connections
MAX_OPEN_CONNECTIONS = 100_000
MAX_CLOSED_CONNECTIONS = 50_000
MAX_PENDING_CALLS_PER_CONNECTION = 10_000
MAX_APPLICATION_OWNERS = 100_000

# Results are buffered for this many batches (of about 2 MiB), so that they are returned in request order.
REORDER_WINDOW_BATCHES = 6
# The secrets of a batch apply this many batches later, so that shards need not wait for each other.
EXCHANGE_LAG_BATCHES = 2
