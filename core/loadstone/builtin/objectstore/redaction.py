"""Keeping the credentials that a URL carries out of names and messages."""

import re
from urllib.parse import quote, unquote

# A password may hold a slash or an @, as cloud keys do, but a web server's port is no password.
_WEB_PORT = r"(?:(?<=http://)|(?<=https://))[^/@]*:\d+[/?]"
_USER = re.compile(rf"(?<=://)(?:(?!{_WEB_PORT})[^/?:\s]*:(?:(?!://)\S)*|[^/?\s]*)@")
# A bare ? is a glob's.
_QUERY = re.compile(r"\?(?=[^/\s]*=)[^\s'\"]*")
_WEB_QUERY = re.compile(r"(https?://[^\s?#]*)[?#][^\s'\"]*", re.IGNORECASE)
_SHORTEST_SECRET = 8


def public(text: str) -> str:
    """`text` without the user, password and query of any URL in it."""
    return _WEB_QUERY.sub(r"\1", _QUERY.sub("", _USER.sub("", text)))


def scrubbed(text: str, url: str) -> str:
    """A library's words about `url`, which may quote its credentials apart from it."""
    secrets = [part for user in _USER.findall(url) for part in re.split(r"[:/?#@]", user)]
    secrets += [
        pair.partition("=")[2] for query in _QUERY.findall(url) for pair in query.split("&")
    ]
    text = public(text)
    for secret in secrets:
        for form in (secret, unquote(secret), quote(secret, safe="")):
            # A short one is hidden only as a whole word, or it would blot out ordinary text.
            edge = "" if len(form) >= _SHORTEST_SECRET else r"\b"
            text = re.sub(edge + re.escape(form) + edge, "***", text) if form else text
    return text
