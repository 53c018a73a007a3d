"""One repository of the hub, through huggingface_hub and so with its variables and its login."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from io import FileIO
from pathlib import PurePosixPath
from typing import BinaryIO, NamedTuple, cast

import httpx2
from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, get_token, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
)

from proxy.modelfiles.headers import Header, Unusable, header_at_the_start_of
from proxy.pulling.job import PullError

_LONGEST_HEADER = 24 << 20  # The largest vocabularies take about 16 MB.
_CHUNK = 1 << 18
_LOG_IN = "set HF_TOKEN or run `hf auth login`"


class HubFile(NamedTuple):
    path: str
    size: int
    etag: str  # For a large file, this is its SHA-256.


class Repository:
    """It stays at the commit that it first saw. Every method blocks."""

    def __init__(self, name: str) -> None:
        info = HfApi().model_info(name, files_metadata=True, timeout=30)
        self.name = info.id
        self.commit = str(info.sha)
        self.sizes = {
            each.rfilename: each.size or self.file(each.rfilename).size  # A mirror may list none.
            for each in info.siblings or ()
            if each.rfilename.lower().endswith(".gguf") and _stays_inside(each.rfilename)
        }

    def _url(self, path: str) -> str:
        return hf_hub_url(self.name, path, revision=self.commit)

    def file(self, path: str) -> HubFile:
        facts = get_hf_file_metadata(self._url(path))
        if facts.size is None or not re.fullmatch(r"[\w-]+", facts.etag or ""):
            raise errors.FileMetadataError(f"it gives no size or checksum for {path}")
        return HubFile(path, facts.size, str(facts.etag))

    def header_of(self, path: str) -> Header | Unusable:
        headers = build_hf_headers() | {"range": f"bytes=0-{_LONGEST_HEADER - 1}"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with (
            tempfile.NamedTemporaryFile(buffering=0) as start,
            http_stream_backoff("GET", self._url(path), headers=headers, timeout=timeout) as answer,
        ):
            hf_raise_for_status(answer)
            for chunk in answer.iter_bytes(_CHUNK):
                start.write(chunk)
                if start.tell() >= _LONGEST_HEADER:
                    break
            return header_at_the_start_of(start.name)

    def fetch_the_rest(self, file: HubFile, into: FileIO) -> None:
        """The library's own download throws a part away when it is interrupted."""
        constants.DOWNLOAD_CHUNK_SIZE = _CHUNK  # Its 10 MB would make progress jump.
        http_get(
            self._url(file.path),
            cast(BinaryIO, into),
            resume_size=into.tell(),
            headers=build_hf_headers(),
            expected_size=file.size,
        )


def _stays_inside(path: str) -> bool:
    return not path.startswith("/") and ".." not in PurePosixPath(path).parts


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Turns whatever the hub, the network or the disk refuses into a PullError."""
    hub = constants.ENDPOINT
    again = "Pull again, and it goes on where it was"
    try:
        yield
    except errors.GatedRepoError:
        step = "with the account of your token" if get_token() else f"and then {_LOG_IN}"
        raise PullError(f"{name} is gated. Ask for access at {hub}/{name}, {step}") from None
    except errors.RepositoryNotFoundError:
        private = "check that your token may read it" if get_token() else _LOG_IN
        raise PullError(
            f"the hub has no repository {name}. Check its spelling. If it is private, {private}"
        ) from None
    except errors.HFValidationError as error:
        raise PullError(f"{name} cannot be a repository's name: {error}") from None
    except errors.OfflineModeIsEnabled:
        raise PullError("HF_HUB_OFFLINE is set, so nothing is downloaded. Unset it") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        step = f"Check the name, and {_LOG_IN}" if status in (401, 403, 404) else "Try again later"
        raise PullError(f"{hub} refused {name} with HTTP {status}. {step}") from None
    except (errors.FileMetadataError, ValueError, KeyError, TypeError) as error:
        raise PullError(f"{hub} does not answer as a hub ({error}). Check HF_ENDPOINT") from None
    except httpx2.HTTPError as error:
        cause = str(error) or type(error).__name__
        raise PullError(f"the connection to {hub} failed ({cause}). {again}") from None
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        raise PullError(f"{place}{error.strerror or error}. Put that right. {again}") from None
