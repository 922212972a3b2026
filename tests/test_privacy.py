"""What must not reach a stored run or a page."""

import getpass
import socket

from opstudy.system.privacy import scrub


def test_an_embedded_file_is_not_taken_for_a_path():
    image = '<img src="data:image/png;base64,AA+/bb/cc/dd==">'
    assert scrub(f"{image} /srv/client/x.py") == f"{image} …/x.py"


def test_private_details_are_scrubbed(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada l")
    monkeypatch.setenv("SERVICE_TOKEN", "hunter2hunter2")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "engine.example.org")
    text = (
        "ada@engine: '/home/ada l/work/x.py' /srv/client/y.so hunter2hunter2 adapt exp/sum 1/2 </b> https://a.org/b/c"
    )
    assert scrub(text) == "USER@HOST: '…/x.py' …/y.so $SERVICE_TOKEN adapt exp/sum 1/2 </b> https://a.org/b/c"
