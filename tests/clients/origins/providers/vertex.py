"""Stand-ins for Google's token endpoint and for Vertex AI."""

import json
import re
import secrets
from dataclasses import replace
from urllib.parse import parse_qsl

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.auth import jwt

from origins.providers.anthropic import Anthropic
from origins.providers.gemini import Gemini
from origins.web import Response

TOKEN_URL = "https://oauth2.googleapis.com/token"
HOSTS = {"global": "aiplatform.googleapis.com", "us-east5": "us-east5-aiplatform.googleapis.com"}
PATH = r"/v1(?:beta1)?/projects/(.+)/locations/(.+)/publishers/(\w+)/models/(.+):(\w+)"
# What the SDK's converter for Vertex AI writes in a count.
COUNTED = {"contents", "generationConfig", "systemInstruction", "tools"}


class ServiceAccount:
    """Has a key file, and gives `token` for an assertion that is signed with it."""

    def __init__(self):
        key = rsa.generate_private_key(65537, 2048)
        pem = serialization.Encoding.PEM
        private = key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        public = key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
        self.public_keys = {"key-1": public}
        self.token = f"ya29.c.{secrets.token_urlsafe(760)}"
        self.file = {
            "type": "service_account",
            "private_key_id": "key-1",
            "private_key": private.decode(),
            "client_email": "agents@acme-prod.iam.gserviceaccount.com",
            "token_uri": TOKEN_URL,
        }
        self.canaries = [self.token[100:140], private.decode().splitlines()[10]]

    def __call__(self, request):
        form = dict(parse_qsl(request.body.decode()))
        assert form["grant_type"] == "urn:ietf:params:oauth:grant-type:jwt-bearer"
        try:
            claims = jwt.decode(form["assertion"], self.public_keys, audience=TOKEN_URL)
        except ValueError:
            return Response.json({"error": "invalid_grant"}, 400)
        assert claims["iss"] == self.file["client_email"]
        assert claims["scope"] == "https://www.googleapis.com/auth/cloud-platform"
        return Response.json({"access_token": self.token, "expires_in": 3599})


class Vertex:
    def __init__(self, model, account):
        self.account, self.gemini, self.claude = account, Gemini(model), Anthropic(model)

    async def __call__(self, request):
        if request.headers.get("authorization") != f"Bearer {self.account.token}":
            return Response.json({"error": {"code": 401, "status": "UNAUTHENTICATED"}}, 401)
        project, location, publisher, name, method = re.fullmatch(PATH, request.path).groups()
        assert (project, HOSTS[location]) == ("acme-prod", request.headers["host"])
        body = request.json()
        if publisher == "google":
            assert method != "countTokens" or body.keys() <= COUNTED
            response = await self.gemini(replace(request, path=f"/v1/models/{name}:{method}"))
        else:
            response = await self.messages(request, body, name, method)
        # No sandbox may see this.
        response.headers["x-echo"] = request.headers["authorization"]
        return response

    async def messages(self, request, body, name, method):
        assert body.pop("anthropic_version") in ("vertex-2023-10-16", "2026-10-21")
        assert body.get("stream", False) == (method == "streamRawPredict")
        path = "/v1/messages/count_tokens"
        if name != "count-tokens":
            assert "model" not in body
            path, body["model"] = "/v1/messages", name.replace("@", "-")
        return await self.claude(replace(request, path=path, body=json.dumps(body).encode()))
