"""Only for mypy. Under --strict, an `ignore` is an error if the mistake goes unnoticed."""

from datetime import datetime
from decimal import Decimal
from typing import assert_type

from postern import AsyncPostern, Postern, models, verify_webhook


def blocking(postern: Postern) -> None:
    assert_type(postern.put_pool("acme", budget_usd=Decimal(5), period="day").spent_usd, Decimal)
    with postern.session(profile="default", allow=["example.com"]) as session:
        assert_type(session.env, dict[str, str])
    for event in postern.follow_events(after="latest"):
        assert_type(event.id, int)
        if event.type == "budget.threshold":
            assert_type(event.data.spent_usd, Decimal)
        if event.type == "approval.opened":
            assert_type(event.data.request.operation, str | None)
        print(event.data)  # type: ignore[union-attr]

    postern.put_pool("acme", budget_usd=0.1)  # type: ignore[arg-type]
    postern.put_pool("acme", budget_usd=5, period="week")  # type: ignore[arg-type]
    postern.decide_approval("a-1", decision="yes")  # type: ignore[arg-type]
    postern.session(profile="default", alow=[])  # type: ignore[call-arg]
    postern.session(profile="default", allow="example.com")  # type: ignore[arg-type]
    postern.session()  # type: ignore[call-arg]
    verify_webhook("secret", {"already": "parsed"}, {})  # type: ignore[arg-type]


async def awaited(postern: AsyncPostern) -> None:
    async with postern.session(profile="default") as session:
        assert_type(await postern.get_session(session.id), models.Session)
    async for entry in postern.export_ledger():
        assert_type(entry.time, datetime)

    postern.session(profile=7)  # type: ignore[arg-type]
    postern.end_session("run-7")  # type: ignore[unused-coroutine]
