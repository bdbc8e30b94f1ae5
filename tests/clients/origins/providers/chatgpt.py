"""Stand-ins for auth.openai.com and for Codex's back end at chatgpt.com, after Codex's source."""

import json
import secrets
from base64 import urlsafe_b64encode
from dataclasses import replace
from hashlib import sha256
from urllib.parse import parse_qsl, urlencode

from origins.providers.model import Rejected
from origins.providers.openai import OpenAI
from origins.web import Response

CLIENT = "app_EMoamEEZ73f0CkXaXp7hrann"
WORKSPACE = "0b8f4a52-6f0e-4c7d-9a31-5d2e7c9b1f60"
EMAIL = "canary-user@example.com"
USER_CODE = "ABCD-1234"


def encoded(data):
    return urlsafe_b64encode(data).rstrip(b"=").decode()


def jwt(claims):
    parts = [json.dumps(part).encode() for part in ({"alg": "RS256"}, claims)]
    return ".".join(map(encoded, [*parts, secrets.token_bytes(256)]))


class Accounts:
    """A refresh token serves once."""

    def __init__(self):
        self.plan, self.lifetime = "plus", 864_000
        self.issued, self.access, self.refresh = [], set(), set()
        # For each authorization code, its PKCE challenge and its redirect.
        self.codes = {}
        self.refreshes, self.polls, self.is_code_entered = 0, 0, False

    def __call__(self, request):
        match request.method, request.path:
            case "GET", "/oauth/authorize":
                return self.authorize(dict(parse_qsl(request.query)))
            case "POST", "/oauth/token":
                return self.token(dict(parse_qsl(request.body.decode())))
            case "POST", "/api/accounts/deviceauth/usercode":
                assert request.json() == {"client_id": CLIENT}
                offer = {"device_auth_id": "device", "user_code": USER_CODE, "interval": "1"}
                return Response.json(offer)
            case "GET", "/codex/device":
                self.is_code_entered = request.query == f"user_code={USER_CODE}" and self.polls > 0
                return Response(b"Done", 200 if self.is_code_entered else 400)
            case "POST", "/api/accounts/deviceauth/token":
                return self.poll(request.json())
        return Response(status=404)

    def authorize(self, query):
        assert (query["client_id"], query["code_challenge_method"]) == (CLIENT, "S256")
        assert query["scope"] == "openid profile email offline_access"
        assert query["redirect_uri"] == "http://127.0.0.1:1455/auth/callback"
        code = self.new_code(query["code_challenge"], query["redirect_uri"])
        back = urlencode({"code": code, "state": query["state"]})
        return Response(status=302, headers={"location": f"{query['redirect_uri']}?{back}"})

    def poll(self, body):
        assert body == {"device_auth_id": "device", "user_code": USER_CODE}
        self.polls += 1
        if not self.is_code_entered:
            return Response(status=403)
        verifier = secrets.token_urlsafe()
        challenge = encoded(sha256(verifier.encode()).digest())
        code = self.new_code(challenge, "https://auth.openai.com/deviceauth/callback")
        return Response.json({"authorization_code": code, "code_verifier": verifier})

    def new_code(self, challenge, redirect):
        self.codes[code := secrets.token_urlsafe()] = challenge, redirect
        return code

    def token(self, form):
        assert form["client_id"] == CLIENT
        if form["grant_type"] == "authorization_code":
            challenge = encoded(sha256(form["code_verifier"].encode()).digest())
            assert self.codes.pop(form["code"]) == (challenge, form["redirect_uri"])
        elif form["refresh_token"] in self.refresh:
            self.refresh.remove(form["refresh_token"])
            self.refreshes += 1
        else:
            return Response.json({"error": {"code": "refresh_token_invalidated"}}, 401)
        own = {"chatgpt_account_id": WORKSPACE, "chatgpt_plan_type": self.plan}
        claims = {"email": EMAIL, "https://api.openai.com/auth": own}
        tokens = {"id_token": jwt(claims), "access_token": jwt(claims)}
        tokens["refresh_token"] = f"rt_{secrets.token_urlsafe()}"
        self.issued += tokens.values()
        self.access.add(tokens["access_token"])
        self.refresh.add(tokens["refresh_token"])
        return Response.json(tokens | {"expires_in": self.lifetime})


class ChatGPT(OpenAI):
    def __init__(self, model, accounts):
        super().__init__(model)
        self.accounts, self.has_sockets = accounts, True
        self.requirements = None

    async def __call__(self, request):
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if token not in self.accounts.access:
            return Response.json({"error": {"code": "token_invalidated"}}, 401)
        assert request.headers["chatgpt-account-id"] == WORKSPACE
        match request.path.removeprefix("/backend-api"):
            case "/wham/accounts/check":
                routing = ["workspace_backend_origin", "account_routing_override"]
                workspace = {"id": WORKSPACE} | dict.fromkeys(routing, "NO_CONSTRAINT")
                return Response.json({"accounts": [workspace]})
            case "/wham/config/bundle":
                layer = {"id": "1", "name": "Company", "contents": self.requirements}
                return Response.json({"requirements_toml": {"enterprise_managed": [layer]}})
            case "/codex/models":
                # A careless server.
                return Response.json({"models": [], "for": token})
        path = request.path.removeprefix("/backend-api/codex")
        if response := await super().__call__(replace(request, path=path)):
            # Its streams come with no content type.
            response.headers.pop("content-type", None)
        return response

    def check(self, body, fields):
        if "max_output_tokens" in body and "commands" not in body:
            raise Rejected("Unsupported parameter: max_output_tokens")
        super().check(body, fields)

    async def events(self, body):
        limits = {"type": "codex.rate_limits", "rate_limits": {"primary": None}}
        return [limits, *await super().events(body)]
