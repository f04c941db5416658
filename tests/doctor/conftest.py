import pytest

from tonnage.doctor import diagnose


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    """The logs name models that do not exist."""
    monkeypatch.setattr(diagnose, "describe_if_at_hand", lambda model, launch: None)
