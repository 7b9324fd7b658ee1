"""`/v1/models`."""

from typing import Literal

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from ekiden.api.endpoint import check_model, get_llm, json_response


class Model(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class Models(Struct):
    object: Literal["list"]
    data: list[Model]


async def list_models(request: Request) -> Response:
    return json_response(Models("list", [_describe(request)]))


async def show_model(request: Request) -> Response:
    check_model(request.path_params["name"], get_llm(request))
    return json_response(_describe(request))


def _describe(request: Request) -> Model:
    llm, started = get_llm(request), request.app.state.started
    return Model(llm.model, "model", started, "ekiden", llm.engine_client.max_model_len)
