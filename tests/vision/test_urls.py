"""Nothing here connects to anything but its own servers on loopback, or looks up a name."""

import base64
import os
import socket
import time
from urllib.parse import quote

import pytest

from tests.support.image_host import image_host
from tonnage.core.errors import InputError
from tonnage.vision import urls
from tonnage.vision.addresses import is_public
from tonnage.vision.urls import UrlReader

DATA = bytes(range(256)) * 4


@pytest.fixture
def host():
    with image_host(DATA) as server:
        yield server


def read(url, domains=(), folder=None, seconds=10):
    held = []
    data = UrlReader(domains, folder and str(folder), seconds).read(url, time.monotonic() + seconds, held.append)
    assert sum(held) == len(data)
    return data


def test_only_the_internets_addresses_are_public():
    public = "8.8.8.8 172.32.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::808:808"
    others = (
        "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200 192.0.0.192 168.63.129.16 "
        "198.18.0.1 224.0.0.1 255.255.255.255 ::1 :: fe80::1%eth0 fd00:ec2::254 fec0::1 ff0e::1 ::ffff:127.0.0.1 "
        "::10.0.0.1 64:ff9b::a9fe:a9fe 64:ff9b:1::1 2002:7f00:1:: 2001:0:808:808::1 2001:db8::1"
    )
    assert [each for each in f"{public} {others}".split() if is_public(each)] == public.split()


def test_base64_reads_as_people_write_it():
    plain = base64.b64encode(DATA).decode()
    for text in (plain, plain.rstrip("="), quote(plain, ""), base64.urlsafe_b64encode(DATA).decode()):
        assert read(f"data:image/png;base64,{text}") == DATA
    assert read("DATA:;BASE64," + base64.encodebytes(DATA).decode().replace("\n", "\r\n")) == DATA


@pytest.mark.parametrize(
    ("url", "why"),
    [
        ("data:image/png,abc", "must look like"),
        ("data:image/png;base64,a*é", "valid base64"),
        ("picture.png", "must begin with"),
        ("ftp://127.0.0.1/a.png", "must begin with"),
        ("http://[::1/a.png", "malformed"),
        ("http://127.0.0.1:99999/", "malformed"),
        pytest.param("A" * 9000, "base64 needs data:", id="bare base64"),
    ],
)
def test_a_bad_url_is_refused(url, why):
    with pytest.raises(InputError, match=why):
        read(url)


def test_loopback_is_reached_only_when_it_is_named(host):
    for name in ("127.0.0.1", "2130706433", "0x7f.1"):
        with pytest.raises(InputError, match="not on the public internet"):
            read(f"http://{name}:{host.server_port}/a")
    with pytest.raises(InputError, match="not among --allowed-media-domains"):
        read(f"{host.url}/a", ["images.test"])
    assert not host.asked
    for path in ("/a b/é.png?x=%20", "/chunked", "/moved?/a"):
        assert read(host.url + path, ["127.0.0.1"]) == DATA
    assert host.asked[0][1] == "/a%20b/%C3%A9.png?x=%20"


def test_a_variable_forbids_redirects(host, monkeypatch):
    monkeypatch.setenv("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")
    with pytest.raises(InputError, match="VLLM_MEDIA_URL_ALLOW_REDIRECTS"):
        read(f"{host.url}/moved?/a", ["127.0.0.1"])
    assert len(host.asked) == 1


def test_a_redirect_is_checked_as_the_first_url_is(host, monkeypatch, tmp_path):
    monkeypatch.setattr(urls, "is_public", lambda address: address == "127.0.0.1")
    (path := tmp_path / "a.png").write_bytes(DATA)
    with image_host(DATA, "127.0.0.2") as inner:
        for target, domains, why in [
            (inner.url, (), "not on the public internet"),
            (inner.url, ["127.0.0.1"], "not among"),
            (path.as_uri(), (), "must begin with"),
        ]:
            with pytest.raises(InputError, match=why):
                read(f"{host.url}/moved?{target}", domains, tmp_path)
        assert len(host.asked) == 3 and not inner.asked


def test_the_address_that_was_checked_is_the_one_connected_to(host, monkeypatch):
    answers = [["127.0.0.1"], ["127.0.0.1", "127.0.0.2"]]
    monkeypatch.setattr(urls, "is_public", lambda address: address == "127.0.0.1")
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda _, port, type: [(socket.AF_INET, type, 0, "", (a, port)) for a in answers.pop(0)]
    )
    name = f"images.test:{host.server_port}"
    assert read(f"http://{name}/a") == DATA
    with pytest.raises(InputError, match="not on the public internet"):
        read(f"http://{name}/a")
    assert host.asked == [(name, "/a")]


@pytest.mark.parametrize(
    ("route", "why"),
    [
        ("missing", "status 404$"),
        ("moved", "redirects more than 5 times"),
        ("short", "cut short"),
        ("other", "is not HTTP$"),
        ("huge", "over the limit of 32"),
        ("endless", "over the limit of 32"),
        ("slow-head", "within 0.3 s"),
        ("slow-body", "within 0.3 s"),
    ],
)
def test_a_host_that_misbehaves_is_given_up(host, route, why):
    with pytest.raises(InputError, match=why):
        read(f"{host.url}/{route}", ["127.0.0.1"], seconds=0.3 if "slow" in route else 10)


def test_files_are_read_only_from_the_allowed_folder(tmp_path):
    (folder := tmp_path / "media").mkdir()
    for path in (folder / "a b.png", tmp_path / "media-other"):
        path.write_bytes(DATA)
    (folder / "link").symlink_to(tmp_path / "media-other")
    os.mkfifo(folder / "pipe")
    assert read((folder / "a b.png").as_uri(), folder=folder) == DATA
    with pytest.raises(InputError, match="need --allowed-local-media-path"):
        read((folder / "a b.png").as_uri())
    whys = {"/link": "outside", "/../media-other": "outside", "-other": "outside", "/pipe": "ordinary", "/b": "No such"}
    for ending, why in whys.items():
        with pytest.raises(InputError, match=why):
            read(folder.as_uri() + ending, folder=folder)
