"""Runs `yarnsniff serve` as a subprocess, or a `Server` in this process with a client for it."""

import asyncio
import json
import math
import signal
import subprocess
from contextlib import contextmanager

from tests.support import COMMAND, json_lines
from yarnsniff.replay import Options, make_plan
from yarnsniff.replay.execution.dialects import get_dialect
from yarnsniff.replay.rpc.client import RpcClient
from yarnsniff.replay.rpc.login import SimpleLogin
from yarnsniff.replay.server import Server
from yarnsniff.replay.session.bodies import encode_body
from yarnsniff.replay.session.model import get_session_methods


class ServerProcess:
    def __init__(self, process):
        self.process = process
        self.listening = json.loads(process.stdout.readline() or process.stderr.read())
        self.environment = self.listening["environment"]

    def stop(self, signal_number=signal.SIGTERM):
        self.process.send_signal(signal_number)
        output, self.stderr = self.process.stdout.read(), self.process.stderr.read()
        *self.events, self.closed = json_lines(output)
        return self.process.wait(60)


@contextmanager
def serve_in_subprocess(*arguments):
    command = [*COMMAND, "serve", *map(str, arguments), "--listen", "127.0.0.1:0", "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8"
    ) as process:
        try:
            yield ServerProcess(process)
        finally:
            process.terminate()


class MockServerClient:
    """Authenticates with SIMPLE, and tracks the response id as an AM does."""

    def __init__(self, server, session, exchanges):
        self.server, self.exchanges = server, exchanges
        self.framing, self.clients, self.response_id = get_dialect(session).framing, {}, 0

    def get_container_id(self, number):
        application = self.server.attempt.removeprefix("appattempt_").rpartition("_")[0]
        return f"container_{application}_01_{number:06d}"

    @property
    def problems(self):
        return [exchange.problem for exchange in self.exchanges if exchange.problem]

    def get_address(self, role):
        endpoint = self.server.target.resource_managers[0]
        localizer = endpoint.client_address._replace(port=self.server.ports.localizer)
        node = next(iter(self.server.nodes.values()))
        return {
            "client": endpoint.client_address,
            "rm": endpoint.scheduler_address,
            "node": node,
            "localizer": localizer,
        }[role]

    def get_client(self, role, login=None):
        if login or role not in self.clients:
            self.disconnect(role)
            login = login or SimpleLogin("alice")
            self.clients[role] = RpcClient([self.get_address(role)], self.framing, lambda: login, 30)
        return self.clients[role]

    def disconnect(self, role):
        if role in self.clients:
            self.clients.pop(role).close()

    async def send_request(self, method, role=None, login=None, **request):
        operation = get_session_methods("v9")[method]
        client = self.get_client(role or operation.role, login)
        return await client.call(method, operation, encode_body(operation.request_type, request))

    async def call(self, method, **request):
        return (await self.send_request(method, **request)).answer

    async def register(self):
        self.response_id = 0
        return await self.call("registerApplicationMaster")

    async def send_heartbeat(self, **request):
        self.last_reply = await self.send_request("allocate", **{"response_id": self.response_id} | request)
        self.response_id = self.last_reply.answer.response.get("response_id", self.response_id)
        return self.last_reply.answer

    async def start_containers(self, *numbers):
        tokens = {granted["id"]: granted["container_token"] for granted in self.granted_containers}
        starts = [{"container_token": tokens[self.get_container_id(number)]} for number in numbers]
        return await self.call("startContainers", start_container_request=starts)

    async def request_containers(self, *asks):
        await self.send_heartbeat(ask=list(asks))
        await self.send_heartbeat()
        self.granted_containers = self.last_reply.decode_with_secrets().get("allocated_containers", [])
        return self.granted_containers


def run_with_client(session, run_client, speed=math.inf):
    async def run_with_server():
        exchanges = []
        async with Server(make_plan(session, Options(speed=speed)), report=exchanges.append) as server:
            am = MockServerClient(server, session, exchanges)
            try:
                await asyncio.wait_for(run_client(am), 60)
            finally:
                for role in list(am.clients):
                    am.disconnect(role)

    asyncio.run(run_with_server())
