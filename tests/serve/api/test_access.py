"""Who is served: programs and proxies are, and foreign web pages are not."""

import pytest

from serve.api.access import Access, Address
from serve.api.errors import ApiError

LOCAL = Access(listener=Address("127.0.0.1", 30000))
PUBLIC = Access(listener=Address("0.0.0.0", 30000))


def status_of(access, host="127.0.0.1:30000", origin=None, site=None, path="/v1/completions"):
    headers = {"Host": host, "Origin": origin, "Sec-Fetch-Site": site}
    try:
        access.check(path, {name: value for name, value in headers.items() if value})
    except ApiError as error:
        return error.status
    return 200


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"host": "localhost:30000"},
        {"host": "[::1]:30000"},
        {"host": "[broken"},
        {"site": "none"},  # typed into the address bar
        {"host": "llm.example"},  # a proxy that passes the host on
        {"host": "llm.example:8443", "origin": "https://llm.example:8443"},
        {"origin": "https://llm.example", "site": "same-origin"},  # one that does not
        {"host": "localhost:8080", "origin": "http://localhost:8080"},
    ],
)
def test_programs_and_proxies_are_served(headers):
    assert status_of(LOCAL, **headers) == status_of(PUBLIC, **headers) == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://site.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:8000", "site": "same-site"},
        {"site": "cross-site", "path": "/health_generate"},  # an image
        {"host": "site.example:30000", "origin": "http://site.example:30000"},  # a rebound name
        {"host": "site.example:8000", "origin": "http://site.example:8000"},  # through a tunnel
    ],
)
def test_foreign_pages_are_refused(headers):
    assert status_of(LOCAL, **headers) == status_of(PUBLIC, **headers) == 403


def test_only_a_public_listener_answers_to_any_name():
    assert status_of(LOCAL, "site.example:30000") == 403
    assert status_of(PUBLIC, "site.example:30000") == 200


def test_allowed_hosts_are_trusted_as_names_and_as_origins():
    access = Access(allowed_hosts=("site.example",), listener=LOCAL.listener)
    assert status_of(access, "Site.example:30000") == 200
    assert status_of(access, origin="https://site.example", site="cross-site") == 200
    assert status_of(access, origin="https://other.example", site="cross-site") == 403


def test_a_page_reaches_the_engine_only_with_the_key(launch):
    body, page = {"prompt": "Hi"}, {"Origin": "https://site.example", "Content-Type": "text/plain"}
    server = launch()
    assert server.fetch("/v1/completions", body, page).json["type"] == "ForbiddenError"
    rebound = {"Host": f"site.example:{server.address[1]}"}
    assert server.fetch("/server_info", headers=rebound).status == 403
    assert not server.engine.submitted
    curl = {"Content-Type": "application/x-www-form-urlencoded"}
    assert server.fetch("/v1/completions", body, curl).status == 200
    server = launch(api_key="key")
    for key in ({"Authorization": "Bearer key"}, {"x-api-key": "key"}):
        assert server.fetch("/v1/completions", body, page | key).status == 200
