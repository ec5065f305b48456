"""Exports the selected calls as packets, with a comment on each message.

No packet is copied. Each is rebuilt from its headers and the sanitized messages in it, so retransmissions,
unselected calls and undecoded bytes never reach the output.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter
from typing import IO

from yarnsniff.capture.writer import PcapngWriter
from yarnsniff.dissect import Call, CallFilter, CallOrNotice, CapturedMessage, Notice, NoticeKind, limits
from yarnsniff.dissect.reducer import ShardReducer, ShardTraffic
from yarnsniff.export.pcapng.assembler import PacketAssembler
from yarnsniff.export.pcapng.comments import format_packet_comment
from yarnsniff.export.pcapng.packets import EncodedPacket
from yarnsniff.export.pcapng.sanitizer import SanitizeError, sanitize_frame, sanitize_plain_frame
from yarnsniff.export.pcapng.signed_tokens import SignedTokenIndex, TokenLayout, TokenSpan, parse_signed_token
from yarnsniff.export.pcapng.spool import PacketSpool
from yarnsniff.schema.masking.known import KnownSecrets
from yarnsniff.wire.events import Request, Response, ResponseContinuation, WrappedMessage
from yarnsniff.wire.sasl.digest import INTEGRITY

FORMAT_VERSION = 1
EXPORT_MARKER = "Exported by yarnsniff"
_ENCRYPTED_REASON = "that are encrypted, and so cannot be sanitized"

# The spans are empty unless the message was wrapped.
_LocatedMessage = tuple[CapturedMessage, list[TokenSpan]]


@dataclass
class ExportTotals:
    selected_count: int = 0  # calls that passed the filter
    call_count: int = 0  # those with an exported message
    omitted_counts: Counter[str] = field(default_factory=Counter)
    zeroed_counts: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: ExportTotals) -> ExportTotals:
        return ExportTotals(*(value + getattr(other, name) for name, value in vars(self).items()))


def write_pcapng(steps: Iterable[list[list[EncodedPacket]]], file: IO[bytes], show_secrets: bool) -> int:
    """Merge the packets that the exporters of all shards return at each step, and return their count."""
    # Nothing is written if reading fails, since the first packets come after the input has ended.
    steps = iter(steps)
    first_step = next(filter(any, steps), [])
    secrets = "are NOT masked" if show_secrets else "are overwritten"
    writer = PcapngWriter(file, [f"{EXPORT_MARKER}, format {FORMAT_VERSION}. Secrets {secrets}."])
    packet_count = 0
    for parts in chain([first_step], steps):
        for _, link_type, block in sorted(chain(*parts), key=itemgetter(0)):
            writer.write_block(link_type, block)
        packet_count += sum(map(len, parts))
    return packet_count


class PcapngExporter(ShardReducer[list[EncodedPacket], ExportTotals]):
    """Exports one shard, given unfiltered results and `encode_packet_headers`.

    It spools the selected messages, and returns their packets after the input has ended.
    """

    def __init__(self, call_filter: CallFilter | None, show_secrets: bool) -> None:
        self._spool, self._call_filter, self._show_secrets = PacketSpool(), call_filter or None, show_secrets
        self._secrets = KnownSecrets()
        self._pending_messages: dict[int, _LocatedMessage] = {}  # by `id(event)`, until their calls finish
        # By step. Like calls, they wait for the secrets of the next batches.
        self._fatal_responses: deque[list[_LocatedMessage]] = deque()
        self._signed_tokens = SignedTokenIndex()
        self._last_encrypted_token: TokenLayout | None = None
        self._totals = ExportTotals()

    def add_traffic(self, traffic: ShardTraffic) -> None:
        self._secrets = traffic.secrets
        if traffic.packets is not None:
            self._spool.add_headers(traffic.packets, traffic.last_packet_number)
        self._fatal_responses.append([])
        for message, next_message in zip(traffic.messages, [*traffic.messages[1:], None], strict=False):
            if type(message.event) is WrappedMessage:
                self._add_token(message, is_decrypted=bool(next_message and next_message.is_wrapped))
            else:
                self._add_message(message)
        while len(self._fatal_responses) > (0 if traffic.packets is None else limits.REORDER_WINDOW_BATCHES):
            for message, token_spans in self._fatal_responses.popleft():
                self._export_message(message, token_spans, None)

    def __call__(self, results: list[CallOrNotice]) -> list[EncodedPacket]:
        for result in results:
            self._apply_filter(result)
        self._spool.flush()
        return []

    def iter_final_results(self) -> Iterator[list[EncodedPacket]]:
        """Yield the rebuilt packets of each batch, and delete the spool."""
        omitted_counts = self._totals.omitted_counts
        if self._pending_messages:
            omitted_counts["messages that belong to no call"] += len(self._pending_messages)
        yield from map(PacketAssembler(omitted_counts).assemble_batch, self._spool.iter_batches())
        self._spool.close()

    def get_totals(self) -> ExportTotals:
        return self._totals

    def _add_token(self, message: CapturedMessage, is_decrypted: bool) -> None:
        if _is_integrity_only(message):
            self._signed_tokens.add(parse_signed_token(message))
        elif is_decrypted:
            self._last_encrypted_token = TokenLayout(message)
        elif self._show_secrets:
            self._spool.add_patch(
                message, 0, message.frame, format_packet_comment(message, None, self._secrets)
            )
        else:
            self._totals.omitted_counts[f"messages {_ENCRYPTED_REASON}"] += 1

    def _add_message(self, message: CapturedMessage) -> None:
        """Hold `message` until its call finishes, or export it now if it belongs to no call."""
        event, token_spans = message.event, []
        if message.is_wrapped and _is_integrity_only(message):
            token_spans = self._signed_tokens.locate_frame(message)
        elif (
            message.is_wrapped
            and self._last_encrypted_token
            and self._last_encrypted_token.message.payload_spans is message.payload_spans
        ):
            token_spans = [(self._last_encrypted_token, 0, len(self._last_encrypted_token.message.frame))]
        if type(event) is Request or (type(event) is Response and event.status != "FATAL"):
            self._pending_messages[id(event)] = message, token_spans
        elif type(event) is Response:
            self._fatal_responses[-1].append((message, token_spans))
        else:
            self._export_message(message, token_spans, None)

    def _apply_filter(self, result: CallOrNotice) -> None:
        """Export the messages of `result` if the filter selects it, and otherwise discard them."""
        is_selected = self._call_filter is None or self._call_filter(result)
        if not isinstance(result, Call):
            if is_selected:
                self._select_failure(result)
            return
        request = self._pending_messages.pop(id(result.rpc_request), None)
        response = self._pending_messages.pop(id(result.rpc_response), None)
        if is_selected:
            self._spool.select_connection(result.connection)
            self._totals.selected_count += 1
            has_request = request is not None and self._export_message(*request, result)
            has_response = response is not None and self._export_message(*response, result)
            self._totals.call_count += has_request or has_response

    def _select_failure(self, notice: Notice) -> None:
        if notice.connection:
            self._spool.select_connection(notice.connection)
        elif notice.kind is NoticeKind.REFUSED:
            self._spool.select_refused_connection(notice.packet_number, notice.kind.value)
        else:
            self._totals.omitted_counts[f"connections without RPC traffic ({notice.kind})"] += 1

    def _export_message(
        self, message: CapturedMessage, token_spans: list[TokenSpan], call: Call | None
    ) -> bool:
        """Spool `message` and return True, or count it as omitted and return False."""
        try:
            if message.is_wrapped:
                self._export_wrapped_message(message, token_spans, call)
            else:
                self._spool.add_patch(
                    message,
                    0,
                    self._sanitize_message(message, call),
                    format_packet_comment(message, call, self._secrets),
                )
        except SanitizeError as error:
            self._totals.omitted_counts[f"messages {error}"] += 1
            return False
        return True

    def _export_wrapped_message(
        self, message: CapturedMessage, token_spans: list[TokenSpan], call: Call | None
    ) -> None:
        is_encrypted = not _is_integrity_only(message)
        if is_encrypted and not self._show_secrets:
            raise SanitizeError(_ENCRYPTED_REASON)
        if not token_spans:
            raise SanitizeError("that could not be found in their signed tokens")
        data = token_spans[0][0].message.frame if is_encrypted else self._sanitize_message(message, call)
        offset = 0
        for token, start, size in token_spans:
            if not token.is_written:
                self._spool.add_patch(token.message, 0, self._build_empty_token(token), None)
                token.is_written = True
            comment = (
                format_packet_comment(message, call, self._secrets) if offset + size == len(data) else None
            )
            self._spool.add_patch(token.message, start, data[offset : offset + size], comment)
            offset += size

    def _build_empty_token(self, token: TokenLayout) -> bytes:
        """Return the frame of `token` with its inner frames zeroed, since the filter may select only some."""
        frame = token.message.frame
        if self._show_secrets:
            return frame[: token.start] + bytes(token.end - token.start) + frame[token.end :]
        sanitized = sanitize_frame(token.message, None, self._secrets)
        for part in token.public_ranges:
            sanitized.data[part] = frame[part]
        return bytes(sanitized.data)

    def _sanitize_message(self, message: CapturedMessage, call: Call | None) -> bytes:
        # A ResponseContinuation has no call, so a filter cannot determine whether it is selected.
        if self._show_secrets and not (self._call_filter and type(message.event) is ResponseContinuation):
            return message.frame
        if call and (data := sanitize_plain_frame(message, call)):
            return data
        sanitized = sanitize_frame(message, call, self._secrets)
        if sanitized.zeroed_reason:
            self._totals.zeroed_counts[f"bodies {sanitized.zeroed_reason}"] += 1
        return bytes(sanitized.data)


def _is_integrity_only(message: CapturedMessage) -> bool:
    return message.connection.handshake.protection == INTEGRITY
