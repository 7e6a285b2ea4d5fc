"""HTTP to a vLLM server. Whatever goes wrong there becomes an error that names the server and the route."""

import ipaddress
import os
import re
import time
from typing import Any
from urllib.parse import urlsplit

from covey.console import log, printable
from covey.errors import TrainingError, UsageError

_TOKEN_COUNTS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total\b.* (\S+)$", re.MULTILINE)


class ServerError(TrainingError):
    """status: the HTTP one, if the server answered."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """Any thread may call it. timeout: the seconds for which the server may be silent.

    Each call has a connection of its own and is made once: a second try at a weight update would not be the same call.
    """

    def __init__(self, url: str, timeout: float) -> None:
        try:
            import requests
        except ImportError as error:
            raise UsageError("vllm_mode='server' needs `requests`: install it, or Covey's `vllm` extra.") from error
        self._requests = requests
        self.url = url.rstrip("/").removesuffix("/v1")
        self.host = urlsplit(url).hostname or ""
        self.timeout = timeout

    def get(self, route: str) -> Any:
        return self._json(self._call("GET", route, None, self.timeout))

    def post(self, route: str, body: dict[str, Any] | None = None) -> Any:
        return self._json(self._call("POST", route, body, self.timeout))

    def complete(self, route: str, body: dict[str, Any]) -> Any:
        """A long completion is silent for long, so this has no limit. The caller watches `tokens_so_far`."""
        return self._json(self._call("POST", route, body, None))

    def tokens_so_far(self) -> float:
        """All that the server has read and written, for anyone. It stays 0 under --disable-log-stats."""
        return sum(map(float, _TOKEN_COUNTS.findall(self._call("GET", "/metrics", None, self.timeout).text)))

    def wait_until_up(self) -> None:
        deadline = time.monotonic() + self.timeout
        has_told = False
        while True:
            try:
                self._call("GET", "/health", None, self.timeout)
                return
            except ServerError as error:
                if error.status in (401, 403):
                    raise
                if (seconds := deadline - time.monotonic()) <= 0:
                    raise UsageError(
                        f"No vLLM server was ready at {self.url} within vllm_server_timeout, {self.timeout:g} s. Start "
                        "one with `VLLM_SERVER_DEV_MODE=1 vllm serve MODEL --logprobs-mode processed_logprobs`, at an "
                        f"address that every training process can reach. {error}"
                    ) from error
            if not has_told:
                log.info(f"Waiting for the vLLM server at {self.url}.")
                has_told = True
            time.sleep(min(1.0, seconds))

    def _call(self, method: str, route: str, body: Any, patience: float | None) -> Any:
        where = f"{method} {route} on the vLLM server at {self.url}"
        key = os.environ.get("VLLM_API_KEY")
        try:
            with self._requests.Session() as session:
                session.trust_env = not _is_loopback(self.host)  # a proxy's loopback is not ours
                reply = session.request(
                    method,
                    self.url + route,
                    json=body,
                    headers={"Authorization": f"Bearer {key}"} if key else None,
                    timeout=(self.timeout, patience),
                    allow_redirects=False,
                )
        except self._requests.Timeout as error:
            raise ServerError(f"{where} got no answer within vllm_server_timeout, {self.timeout:g} s.") from error
        except self._requests.RequestException as error:
            raise ServerError(f"{where} failed, as it is down or out of reach: {error}") from error
        if reply.status_code != 200:
            advice = " Set VLLM_API_KEY to its --api-key." if reply.status_code == 401 else ""
            said = printable(reply.text[:600])
            raise ServerError(f"{where} failed with status {reply.status_code}: {said}{advice}", reply.status_code)
        return reply

    def _json(self, reply: Any) -> Any:
        try:
            return reply.json() if reply.content else None
        except ValueError as error:
            raise ServerError(f"{reply.url} did not answer in JSON, so it is not a vLLM server.") from error


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
