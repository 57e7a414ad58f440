"""The fsspec file system for a URL."""

from typing import Any

from trainvet.core import errors
from trainvet.core.urls import is_web
from trainvet.sources.io.retries import request_error

_TIMEOUT = 60  # seconds without a byte, after which a request has failed
_SCHEMES_BY_PACKAGE = {
    "s3fs": ("s3", "s3a"),
    "gcsfs": ("gs", "gcs"),
    "huggingface_hub": ("hf",),
    "aiohttp": ("http", "https"),
}


def filesystem(url: str) -> tuple[Any, str]:
    """Return the file system, and the URL's path in it."""
    import fsspec

    scheme = url.partition("://")[0].lower()
    package = next((name for name, known in _SCHEMES_BY_PACKAGE.items() if scheme in known), None)
    try:
        if is_web(url):  # url_to_fs would take the `::` of an IPv6 address for a chain of URLs
            return fsspec.filesystem(scheme, client_kwargs=_session_options()), url
        options = {"use_listings_cache": False} if package in ("s3fs", "gcsfs") else {}
        found: tuple[Any, str] = fsspec.core.url_to_fs(url, **options)
        return found
    except ImportError as error:
        hint = f"pip install {package}" if package else str(error)
        message = f"no driver for {scheme}:// is installed"
        raise errors.MissingPackageError(message, hint, url) from None
    except ValueError as error:
        hint = "Write a URL such as s3://bucket/file.pt, gs://..., hf://... or https://..."
        raise errors.UsageError(f"the URL is not understood: {error}", hint, url) from None
    except OSError as error:
        raise request_error(error, url) from None


def _session_options() -> dict[str, Any]:
    import aiohttp

    return {
        # By default a request may take five minutes in all, however well it is going.
        "timeout": aiohttp.ClientTimeout(sock_connect=_TIMEOUT, sock_read=_TIMEOUT),
        "trust_env": True,
        "requote_redirect_url": False,  # a signature holds only for the URL as it was written
    }
