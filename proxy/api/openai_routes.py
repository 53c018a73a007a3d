"""OpenAI's own routes, which engines speak too, so the body is checked but not translated."""

import re
from collections.abc import Mapping

from proxy.api.bodies import check_types, required_objects
from proxy.api.chat_writer import ChatWriter
from proxy.api.dialect import Dialect
from proxy.api.multipart import Form
from proxy.config.schema import Limits
from proxy.config.values import LIMIT_FIELDS
from proxy.errors import ApiError, bad_request
from proxy.fleet.catalog import Route
from proxy.jsonio import Json, as_object
from proxy.relay.call import Call
from proxy.relay.chat_job import ChatJob
from proxy.relay.job import Job
from proxy.relay.plain_jobs import CompletionJob, MediaJob, PlainJob

# Only the fields that Turnout reads. The engine judges the rest.
_GENERATION_FIELDS: dict[str, type] = {
    **dict.fromkeys(("n", *LIMIT_FIELDS), int),
    "model": str,
    "stream": bool,
    "stream_options": dict,
}
_CHAT_FIELDS: dict[str, type] = {
    **_GENERATION_FIELDS,
    "tools": list,
    "response_format": dict,
    "chat_template_kwargs": dict,
}
_CONTENT_TYPES = (str, list, type(None))


class Chat(Dialect):
    def translate(self, body: Json, limits: Limits) -> Json:
        check_types(body, _CHAT_FIELDS)
        for position, message in enumerate(required_objects(body, "messages", limits.messages)):
            if not isinstance(message.get("role"), str):
                field = f"messages[{position}].role"
                raise bad_request(f"`{field}` must be a string, such as `user`", field)
            if not isinstance(message.get("content"), _CONTENT_TYPES):
                field = f"messages[{position}].content"
                raise bad_request(f"`{field}` must be a string or an array of parts", field)
        return body

    def job(self, call: Call, route: Route) -> Job:
        if not hasattr(self, "_writer"):  # one reply, even if a fallback model ends up giving it
            field = call.reasoning.over(route.settings.reasoning).field
            self._writer = ChatWriter(call.model, field, as_object(call.body.get("stream_options")))
        return ChatJob(call, route, self.channel, self.meter, self._writer, self.hints)


class Completions(Dialect):
    def translate(self, body: Json, limits: Limits) -> Json:
        check_types(body, _GENERATION_FIELDS)
        if not isinstance(body.get("prompt"), str | list):
            raise bad_request("`prompt` must be a string or an array", "prompt")
        return body

    def job(self, call: Call, route: Route) -> Job:
        return CompletionJob(call, route, self.channel, self.meter)


class Plain(Dialect):
    def translate(self, body: Json, limits: Limits) -> Json:
        check_types(body, {"model": str})
        body.pop("stream", None)
        return body

    def job(self, call: Call, route: Route) -> Job:
        return PlainJob(call, route, self.channel, self.meter)


class Media(Dialect):
    def read(self, content: bytes, headers: Mapping[str, str], limits: Limits) -> Json:
        # The path goes upstream, so it must not be able to climb out of its folder.
        if not re.fullmatch(r"(/[\w-]+)+", self.upstream_path, re.ASCII):
            raise ApiError(404, "not_found", "there is no such audio or image route")
        content_type = headers.get("content-type", "")
        if not content_type.lower().startswith("multipart/form-data"):
            return super().read(content, headers, limits)
        form = Form(content_type, content)
        self.content_type, self.encode_form = form.content_type, form.encode
        return form.fields

    def translate(self, body: Json, limits: Limits) -> Json:
        check_types(body, {"model": str})
        return body

    def job(self, call: Call, route: Route) -> Job:
        return MediaJob(call, route, self.channel, self.meter)
