"""Events, requests, decisions, rewards and rejected records, with their values and times."""
