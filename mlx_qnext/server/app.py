"""The routes."""

import math
import time
from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route

from mlx_qnext.engine.service import Service
from mlx_qnext.server.chat import Chat
from mlx_qnext.server.completions import Completions
from mlx_qnext.server.failures import Failure
from mlx_qnext.server.messages import Messages, count_tokens
from mlx_qnext.server.prompts import Served
from mlx_qnext.server.relay import Api, Relay
from mlx_qnext.server.responses import Responses
from mlx_qnext.text.messages import Json

APIS: dict[str, Api] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": count_tokens,
}


def make_app(service: Service, served: Served, relay: Relay) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.router.routes += [Route(path, relay, methods=["POST"]) for path in relay.apis]
    card = _model_card(served)

    @app.get("/v1/models")
    async def models() -> Response:
        page = {"has_more": False, "first_id": served.name, "last_id": served.name}
        return JSONResponse({"object": "list", "data": [card], **page})

    @app.get("/v1/models/{name:path}")
    async def model() -> Response:
        return JSONResponse(card)

    @app.get("/health")
    def health() -> Response:
        if fault := service.fault():
            return JSONResponse({"status": "failing", "reason": fault}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(relay.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_route(http: Request, error: HTTPException) -> Response:
        message = (
            f"There is no {http.method} {http.scope['path']}. "
            f"POST to {', '.join(relay.apis)}, or GET /v1/models, /health or /metrics."
        )
        return Failure(error.status_code, message).response(http)

    return app


def _model_card(served: Served) -> Json:
    """The fields of both vendors, since they share the route."""
    now, limit = int(time.time()), served.engine.context_limit
    return {
        "id": served.name,
        "object": "model",
        "created": now,
        "owned_by": "mlx-qnext",
        "type": "model",
        "display_name": served.name,
        "created_at": datetime.fromtimestamp(now, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": int(limit) if limit < math.inf else None,
    }
