"""From an exception to a status, and to each API's error shape."""

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from mlx_qnext.engine.service import BusyError
from mlx_qnext.errors import ContextError, ModelError, QNextError, WatchdogError
from mlx_qnext.server.log import log_request, logger
from mlx_qnext.text.messages import Json

GONE = 499, "The client left."  # By custom, logs give this status to an abandoned request.
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "api_error",
}


class Failure(Exception):
    """What a client is told in place of a reply."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        # A message may quote the request, at any length and with half a surrogate pair.
        message = message.encode(errors="replace").decode()
        self.message = message if len(message) < 1000 else f"{message[:600]} ... {message[-300:]}"
        self.status, self.code = status, code

    def for_openai(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": None, "code": self.code}}

    def for_anthropic(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        kind = "overloaded_error" if self.code == "overloaded" else kind
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, http: Request) -> JSONResponse:
        path = http.scope["path"]
        anthropic = path.startswith("/v1/messages") or (
            "anthropic-version" in http.headers and not path.endswith(("completions", "responses"))
        )
        headers = {503: {"retry-after": "1"}, 401: {"www-authenticate": "Bearer"}}.get(self.status)
        body = self.for_anthropic() if anthropic else self.for_openai()
        return JSONResponse(body, self.status, headers)

    def refuse(self, http: Request) -> JSONResponse:
        """Log and answer a request that does not reach the handler."""
        log_request(f"{http.method} {http.scope['path'][:100]}", self.status, reason=self.message)
        return self.response(http)


def failure_of(error: Exception) -> Failure:
    match error:
        case Failure():
            return error
        case ClientDisconnect():
            return Failure(*GONE)
        case BusyError():
            return Failure(503, str(error), "overloaded")
        case ContextError():
            # Clients look for these words, or this code, to know that they should compact.
            return Failure(400, f"The prompt is too long. {error}", "context_length_exceeded")
        case QNextError() if not isinstance(error, ModelError):
            return Failure(400, str(error))
    logger.error("A request failed.", exc_info=error)
    message = f"An internal {type(error).__name__} ended this request. See the server's log."
    message = str(error) if isinstance(error, WatchdogError) else message
    return Failure(503, message, "server_error")
