"""/openapi.json and /docs, which FastAPI makes from the table of routes."""

import re
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from tonnage.core.version import VERSION
from tonnage.server.protocol.requests import Body
from tonnage.server.protocol.route import Route


def docs_app(routes: Sequence[Route]) -> FastAPI:
    """The routes read their own bodies, within the reserve, so FastAPI must be told their shapes."""
    shapes: list[Any] = [(shape, "validation") for route in routes if not route.is_upload for shape in route.bodies]
    references, schemas = models_json_schema(shapes, ref_template="#/components/schemas/{model}")
    app = FastAPI(title="Tonnage", version=VERSION, redoc_url=None, swagger_ui_oauth2_redirect_url=None)
    for route in {(route.method, route.path): route for route in routes}.values():
        if route.is_upload:
            content = {"multipart/form-data": {"schema": _with_file(*route.bodies)}}
        else:  # each kind of model has its own /invocations
            bodies = (shape for each in routes if each[:2] == route[:2] for shape in each.bodies)
            either = [references[shape, "validation"] for shape in bodies]
            content = {"application/json": {"schema": either[0] if len(either) == 1 else {"anyOf": either}}}
        body = {"requestBody": {"required": True, "content": content}} if route.bodies else None
        names = re.findall(r"{(\w+)", route.path)
        parameters = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names]
        extra = (body or {}) | ({"parameters": parameters} if parameters else {})
        app.add_api_route(route.path, route.handler, methods=[route.method], openapi_extra=extra)
    document = app.openapi()  # which the app keeps
    key = {"type": "http", "scheme": "bearer"}
    document["components"] = {"schemas": schemas["$defs"], "securitySchemes": {"key": key}}
    document["security"] = [{"key": []}, {}]
    return app


def _with_file(fields: type[Body]) -> dict[str, Any]:
    schema = fields.model_json_schema()
    schema["properties"]["file"] = {"type": "string", "format": "binary"}
    return schema | {"required": ["file"]}
