"""Files from the Hugging Face Hub: from the cache if they are there, and without long retries if the Hub is not."""

import contextlib
import itertools
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from diptych.configs.errors import UserError
from diptych.engine.store.weights.base import DownloadFailed


class Repository:
    """One commit of a model on the Hub. A branch moves, so the first file that is found settles which."""

    def __init__(self, name: str) -> None:
        """`name` may end in `@REVISION`."""
        self.full_name = name
        self.name, _, revision = name.partition("@")
        self.revision = revision or None
        try:
            huggingface_hub.utils.validate_repo_id(self.name)
        except HFValidationError:
            raise UserError(
                f"'{self.name}' is not the name of a model on the Hugging Face Hub, such as facebook/dinov2-small. "
                "Give a folder's path without hf: before it."
            ) from None

    def find(self, *filenames: str) -> Path | None:
        """One of these files on this machine, or None if the repository has none of them.

        Any that is cached will do, since the cache may not know that those before it do not exist.
        """
        known = {
            filename: huggingface_hub.try_to_load_from_cache(self.name, filename, revision=self.revision)
            for filename in filenames
        }
        cached = ((filename, path) for filename, path in known.items() if isinstance(path, str))
        downloaded = ((filename, self._download(filename)) for filename, path in known.items() if path is None)
        for filename, path in itertools.chain(cached, downloaded):
            if path:
                self.revision = Path(path).parents[filename.count("/")].name  # snapshots/COMMIT/FILENAME
                return Path(path)
        return None

    def _download(self, filename: str) -> str | None:
        try:
            _check_reachable(huggingface_hub.hf_hub_url(self.name, filename, revision=self.revision))
            return huggingface_hub.hf_hub_download(self.name, filename, revision=self.revision)
        except Exception as error:  # the client has many kinds, and changes them between versions
            if _is_absent_file(error):
                return None
            raise download_failed(self.full_name, error) from error


def _check_reachable(url: str) -> None:
    """One try, since the download would retry for minutes where there is no network.

    Any answer will do. The download waits for a busy Hub, notes an absent file in the cache, and raises the rest.
    """
    with contextlib.suppress(HfHubHTTPError):
        huggingface_hub.get_hf_file_metadata(url, timeout=huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)


def _is_absent_file(error: Exception) -> bool:
    return isinstance(error, EntryNotFoundError) and not isinstance(error, FileNotFoundError)  # that one is offline


def download_failed(name: str, error: Exception) -> DownloadFailed:
    if isinstance(error, GatedRepoError):
        return DownloadFailed(
            f"Could not fetch {name}: it is gated. Accept its licence on its page on the Hugging Face Hub, "
            "and log in with: hf auth login"
        )
    if isinstance(error, RepositoryNotFoundError | RevisionNotFoundError):
        return DownloadFailed(
            f"Could not fetch {name}: the Hugging Face Hub has no such model, or it is private. "
            "Check the name, or log in with: hf auth login"
        )
    if isinstance(error.__cause__, HfHubHTTPError):  # the client reports a busy Hub as a file that is not cached
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return DownloadFailed(
        f"Could not fetch {name} ({type(error).__name__}: {first_line}). On a slow network, raise "
        "HF_HUB_ETAG_TIMEOUT, in seconds. Without one, download its folder from the Hugging Face Hub elsewhere and "
        "give that folder's path."
    )
