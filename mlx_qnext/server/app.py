"""The routes."""

import math
import time
from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route

from mlx_qnext.server.errors import Failure
from mlx_qnext.server.handler import TRANSLATORS, Handler
from mlx_qnext.server.metrics import Metrics
from mlx_qnext.server.pool import ModelPool, PooledModel
from mlx_qnext.text.messages import Json


def make_app(pool: ModelPool, handler: Handler, metrics: Metrics) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.router.routes += [Route(path, handler, methods=["POST"]) for path in TRANSLATORS]
    started = int(time.time())

    @app.get("/v1/models")
    async def models() -> Response:
        cards = [_model_card(model, started) for model in pool.models]
        page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        return JSONResponse({"object": "list", "data": cards, **page})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return JSONResponse(_model_card(pool.find(name), started))

    @app.get("/health")
    async def health() -> Response:
        if fault := pool.fault():
            return JSONResponse({"status": "failing", "reason": fault}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    def measurements() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_route(http: Request, error: HTTPException) -> Response:
        message = (
            f"There is no {http.method} {http.scope['path']}. "
            f"POST to {', '.join(TRANSLATORS)}, or GET /v1/models, /health or /metrics."
        )
        return Failure(error.status_code, message).refuse(http)

    return app


def _model_card(model: PooledModel, created: int) -> Json:
    """The fields of both vendors, since they share the route."""
    return {
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "mlx-qnext",
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": int(model.context) if model.context < math.inf else None,
        "loaded": model.service is not None,
    }
