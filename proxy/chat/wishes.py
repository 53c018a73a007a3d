"""What a Turnout in front asks of the one that has the model, beyond the request's body."""

from functools import lru_cache
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, ValidationError

from proxy.core.errors import bad_request

WISHES_HEADER = "x-turnout-wishes"
_Digest = Annotated[str, Field(max_length=64)]


class Wishes(BaseModel):
    """Any client can send these, so each asks for less than the settings allow, never for more."""

    model_config = ConfigDict(frozen=True)

    budget_tokens: NonNegativeInt | None = None
    budget_seconds: PositiveFloat | None = None
    on_empty: Literal["promote", "keep"] | None = None
    repairs_off: frozenset[str] = frozenset()
    keeps_loops: bool = False
    cache_scope: _Digest = ""  # It divides the sender's own cache further.
    # These tell the sender's own clients apart, and their programs.
    client: _Digest = ""
    program: _Digest = ""
    keep_alive: float | None = None  # It is negative for no end, as in Ollama's API.
    resumes: bool = False  # The last message is a reply that broke off elsewhere.


def owner_of(client: str, wishes: Wishes | None) -> str:
    """What is remembered of one client of a front must not bear on another."""
    return f"{client}\0{wishes.client}" if wishes and wishes.client else client


@lru_cache(maxsize=256)
def wishes_in(header: str) -> Wishes:
    try:
        return Wishes.model_validate_json(header)
    except ValidationError:
        raise bad_request(
            f"the header {WISHES_HEADER} is for another Turnout; leave it out"
        ) from None
