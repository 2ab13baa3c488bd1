import pytest


@pytest.fixture
def marked_kernel(monkeypatch):
    """The kernel adds this to θ's last entry: too little for a repair, and no part of any ledger."""
    from linucb.model.learner import _step_through as step_arm

    def marked(a_inv, theta, *events, **more):
        count = step_arm(a_inv, theta, *events, **more)
        theta[-1] += 2.0**-50
        return count

    monkeypatch.setattr("linucb.model.learner._step_through", marked)
    return 2.0**-50
