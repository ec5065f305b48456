"""Routes each request to its mock application, and returns the response after the recorded latency."""

import asyncio
import time
from collections.abc import Callable

from yarnsniff.replay.server.client_service import MockClientService
from yarnsniff.replay.server.connection import ClientInfo
from yarnsniff.replay.server.downloads import simulate_downloads
from yarnsniff.replay.server.exchange import (
    DecodedRequest,
    Exchange,
    ExchangeCallback,
    MatchedResponse,
    UnmatchedRequestError,
    qualify_exception_name,
)
from yarnsniff.replay.server.mock_application import MockApplication
from yarnsniff.replay.server.recording_index import RecordingIndex
from yarnsniff.replay.server.response_encoder import ResponseEncoder
from yarnsniff.replay.session.bodies import find_container_ids, to_session_form
from yarnsniff.replay.session.model import SessionMethod, get_session_methods
from yarnsniff.schema import BodyError
from yarnsniff.wire.events import Request, Response
from yarnsniff.yarn.protocols import Method, Role

PORT_NAMES = {Role.CLIENT: "client", Role.RM: "scheduler", Role.NODE: "node", Role.LOCALIZER: "localizer"}


class Dispatcher:
    """`create_encoder` takes an attempt id and the server's host as the client reached it."""

    def __init__(
        self,
        recording: RecordingIndex,
        create_encoder: Callable[[str, str], ResponseEncoder],
        on_exchange: ExchangeCallback,
    ) -> None:
        self.client_service = MockClientService(recording)
        self._methods = get_session_methods(recording.plan.session.era)
        self._speed = recording.plan.options.speed
        self._create_encoder, self._on_exchange = create_encoder, on_exchange

    def on_connection_error(self, client: ClientInfo, exception: str, message: str) -> None:
        self._on_exchange(
            Exchange(time.time(), str(client.address), client.role, None, "FATAL", exception, problem=message)
        )

    async def handle_request(self, client: ClientInfo, request: Request) -> Response | None:
        """Return the response to `request`, or None if the recorded call received none."""
        body, problem = None, None
        try:
            match, body = await self._match_request(client, request)
        except UnmatchedRequestError as error:
            match, problem = MatchedResponse(error.answer), str(error)
        answer, method = match.answer, request.signature.method
        exception = qualify_exception_name(answer.exception) if answer.status in ("ERROR", "FATAL") else None
        call_fields = (str(client.address), client.role, method, answer.status, exception)
        self._on_exchange(Exchange(time.time(), *call_fields, match.lines, match.note, problem))
        await asyncio.sleep((answer.latency or 0.0) / self._speed)
        if answer.status == "NO_RESPONSE":
            return None
        message = exception and (answer.error or exception)
        return Response(request.call_id, request.retry_count, answer.status, body, 0, exception, message)

    async def _match_request(
        self, client: ClientInfo, request: Request
    ) -> tuple[MatchedResponse, bytes | None]:
        """Return the response to `request` and, if it is a success, its encoded body."""
        method = self._resolve_method(client, request)
        decoded = _decode_request(method, request)
        application = self._select_application(client, method, decoded)
        client.call_count += 1
        if client.role == Role.CLIENT:
            match = self.client_service.handle_request(decoded)
        else:
            match = application.handle_request(client.role, decoded)
        if not match.answer.ok:
            return match, None
        if application.is_sequential and client.role == Role.NODE:
            await simulate_downloads(application.node_manager.pop_pending_downloads(), client.address.host)
        encoder = self._create_encoder(application.attempt_id, client.server_host)
        try:
            return match, encoder.encode(method.response_type, match.answer.response)
        except BodyError as error:
            raise UnmatchedRequestError(f"the recorded response cannot be encoded: {error}") from error

    def _resolve_method(self, client: ClientInfo, request: Request) -> SessionMethod:
        protocol, name, _ = request.signature
        method = self._methods.get(name or "")
        if method is None or method.protocol != protocol:
            raise UnmatchedRequestError(f"unsupported method {name!s:.80} of {protocol!s:.120}")
        if method.role != client.role:
            raise UnmatchedRequestError(
                f"{name} belongs on the {PORT_NAMES[method.role]} port,"
                f" and this is the {PORT_NAMES[client.role]} port"
            )
        return method

    def _select_application(
        self, client: ClientInfo, method: SessionMethod, request: DecodedRequest
    ) -> MockApplication:
        """Return the application of the client's token, else of an id in `request`, else the latest one."""
        service = self.client_service
        candidate_ids = (
            client.application_id,
            request.body.get("application_id"),
            *find_container_ids(method.request_type, request.body),
        )
        application = next(
            filter(None, map(service.find_application, candidate_ids)), service.latest_application
        )
        is_am_restart = (
            request.method == Method.REGISTER_AM
            and not client.call_count
            and application.scheduler.is_registered
            and not application.is_sequential
        )
        return service.start_application(application.application_id) if is_am_restart else application


def _decode_request(method: SessionMethod, request: Request) -> DecodedRequest:
    name, request_type = request.signature.method or "", method.request_type
    if request.body is None:
        return DecodedRequest(name, {}, is_malformed=True)
    try:
        return DecodedRequest(name, to_session_form(request_type, request_type.to_dict(request.body)))
    except BodyError:
        return DecodedRequest(name, {}, is_malformed=True)
