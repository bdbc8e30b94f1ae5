"""What Schemathesis cannot learn from the OpenAPI document. Every check stays on."""

import os
import re

import schemathesis
from schemathesis import Case, HookContext, Response
from schemathesis.core.failures import Failure
from schemathesis.openapi.checks import RejectedPositiveData, UseAfterFree

# A call that fits the document can still be refused for these reasons, which no schema can state.
REASONS = {
    # They depend on the config or the store.
    "createSession": "there is no (profile|pool)|names no operation|most 256 grants|the secret `",
    "updateSession": "there is no profile|above the profile's `max_budget_usd`|the secret `",
    "decideApproval": "an amount goes only with the approval of more budget",
    # They follow a grammar that is too large for a pattern.
    "createGrant": "`(allow|service|repo|push)` cannot be",
    "followAudit": "host name|host pattern|names below it|not a range|IPv6 address",
    "listDecisions": "host name|host pattern|names below it|not a range|IPv6 address",
    "listEvents": "no type of event matches|^cursor_lost",
    "putLogin": "give a `refresh_token`|a token is one line|is an https URL",
    # They relate one parameter to another.
    "listSessions": "`after` goes only with the order `id`|is given twice",
    "endSessions": "give a filter|is given twice",
    "putWatcher": "is given twice",
}


@schemathesis.hook
def before_call(context: HookContext, case: Case, kwargs: dict[str, object]) -> None:
    # Such a response never ends. tests/e2e reads the streams.
    if case.query and case.query.get("follow") in (True, "true"):
        case.query["follow"] = "false"


@schemathesis.hook
def map_case(context: HookContext, case: Case) -> Case:
    """Names things that exist, so that calls get past those look-ups."""
    if case.path == "/v1/approvals/{id}" and case.path_parameters == {"id": "run-7"}:
        case.path_parameters = {"id": os.environ["APPROVAL"]}
    if case.meta and case.meta.generation.mode.is_positive and isinstance(case.body, dict):
        for field, name in [("profile", "default"), ("pool", "acme")]:
            if isinstance(case.body.get(field), str):
                case.body[field] = name
        for field, name in [
            ("services", "anthropic"),
            ("allow", "a.extra.test"),
            ("repos", "acme/app"),
        ]:
            if isinstance(case.body.get(field), list):
                case.body[field] = [name for _ in case.body[field]]
    return case


@schemathesis.hook
def filter_failure(context: HookContext, failure: Failure, case: Case, response: Response) -> bool:
    operation = case.operation.definition.raw["operationId"]
    if isinstance(failure, RejectedPositiveData) and operation in REASONS:
        return not re.search(
            REASONS[operation], "{code}: {message}".format(**response.json()["error"])
        )
    if isinstance(failure, UseAfterFree) and operation == "getSession":
        # DELETE ends a session, and keeps its record for billing.
        return response.json()["state"] != "ended"
    return True
