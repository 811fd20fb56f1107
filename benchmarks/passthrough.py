"""What the hooks add to a request that is not paid for, with a brake installed.

    uv run python benchmarks/passthrough.py

A real request takes hundreds of times as long, which would hide the difference. So each client's own function is
replaced by one that returns at once, the hook is put on that, and the two are timed: CPU time, the best of 7 rounds.
"""

import asyncio
import inspect
import time

import aiohttp
import httpx
import httpx2
import urllib3

import spendbrake

CALLS = 20_000
PATHS = {"GET": "/v1/orders/1234?expand=items", "POST": "/v1/orders"}
ORIGIN = "https://shop.example"


def nothing(*_, **__):
    pass


async def async_nothing(*_, **__):
    pass


def urlopen(pool, method, url, body=None, headers=None, **_):
    pass


async def microseconds(function, *args):
    rounds, awaited = [], inspect.iscoroutinefunction(function)
    for _ in range(7):
        started = time.thread_time()
        for _ in range(CALLS):
            outcome = function(*args)
            if awaited:
                await outcome
        rounds.append(time.thread_time() - started)
    return min(rounds) / CALLS * 1e6


async def main():
    for module in httpx, httpx2:
        module.Client._send_single_request = nothing
        module.AsyncClient._send_single_request = async_nothing
    urllib3.HTTPConnectionPool.urlopen = urlopen
    aiohttp.ClientSession._request = async_nothing
    spendbrake.install(spendbrake.Budget(usd=1), ledger="memory://", request_prices={"search.example": 0.01})

    async with aiohttp.ClientSession() as session:
        for method, path in PATHS.items():
            url = ORIGIN + path
            hooks = {
                "httpx": (httpx.Client._send_single_request, None, httpx.Request(method, url)),
                "httpx, async": (httpx.AsyncClient._send_single_request, None, httpx.Request(method, url)),
                "httpx2": (httpx2.Client._send_single_request, None, httpx2.Request(method, url)),
                "urllib3": (urllib3.HTTPConnectionPool.urlopen, urllib3.connection_from_url(url), method, path),
                "aiohttp": (aiohttp.ClientSession._request, session, method, url),
            }
            for name, (hook, *args) in hooks.items():
                added = await microseconds(hook, *args) - await microseconds(hook.__wrapped__, *args)
                print(f"{method:5}{name:14}{added:5.2f} µs")


if __name__ == "__main__":
    asyncio.run(main())
