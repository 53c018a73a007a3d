"""The operator's own requests, which may name the backend that is to serve them."""

from proxy.apis.api import Api, Reading, Upload, check_types
from proxy.apis.openai import chat, plain


def _at(path: str, api: Api) -> Api:
    def read(upload: Upload) -> Reading:
        request, writer = api.read(upload._replace(path=path))
        check_types(request.body, {"backend": str})
        return request._replace(backend=request.body.pop("backend", None) or ""), writer

    return api._replace(read=read)


ROUTES = {
    "/admin/playground": _at(chat.PATH, chat.CHAT),
    "/admin/playground/embeddings": _at("/v1/embeddings", plain.PLAIN),
}
