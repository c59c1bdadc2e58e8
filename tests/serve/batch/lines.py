"""Batch files for tests."""

import json


def request(custom_id, url="/v1/completions", method="POST", **fields):
    body = {"prompt": "a b c", "max_tokens": 3} | fields
    return json.dumps({"custom_id": custom_id, "method": method, "url": url, "body": body})


def write_requests(path, count, **fields):
    """Returns their ids, sorted."""
    ids = sorted(f"request-{index}" for index in range(count))
    path.write_text("".join(f"{request(name, **fields)}\n" for name in ids))
    return ids


def read_results(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def answered_ids(*paths):
    """Sorted, and with any repeats. Every result must be a reply that ran to its length."""
    results = [result for path in paths for result in read_results(path)]
    for result in results:
        assert result["response"]["body"]["choices"][0]["finish_reason"] == "length"
    return sorted(result["custom_id"] for result in results)
