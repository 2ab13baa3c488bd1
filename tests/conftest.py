import pytest


@pytest.fixture
def marked_kernel(monkeypatch):
    """The kernel adds this to θ's last entry: too little for a repair, and no part of any ledger."""
    from linucb.model.kernels import step_arm

    def marked(a_inv, theta, *events):
        count = step_arm(a_inv, theta, *events)
        theta[-1] += 2.0**-50
        return count

    monkeypatch.setattr("linucb.model.kernels.step_arm", marked)
    return 2.0**-50
