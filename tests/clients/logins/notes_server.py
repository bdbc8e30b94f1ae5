"""The official SDK's server, with OAuth. It approves every login, and prints each token."""

import json
import secrets
import sys
import time

import uvicorn
from mcp.server import MCPServer
from mcp.server.auth.provider import (
    AccessToken,
    AuthorizationCode,
    RefreshToken,
    construct_redirect_uri,
)
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.shared.auth import OAuthToken

ORIGIN = "https://mcp.logins.test:8445"
LIFETIME = 8


class Provider:
    def __init__(self):
        self.clients, self.codes, self.refresh, self.access = {}, {}, {}, {}

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client_info):
        self.clients[client_info.client_id] = client_info

    async def authorize(self, client, params):
        code = secrets.token_hex()
        self.codes[code] = AuthorizationCode(
            code=code,
            client_id=client.client_id,
            expires_at=time.time() + 300,
            **params.model_dump(exclude={"state"}),
        )
        return construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state)

    async def load_authorization_code(self, _client, code):
        return self.codes.pop(code, None)

    async def load_refresh_token(self, _client, token):
        return self.refresh.pop(token, None)

    async def load_access_token(self, token):
        return self.access.get(token)

    async def exchange_authorization_code(self, _client, code):
        return self.issue("authorization_code", code)

    async def exchange_refresh_token(self, _client, token, _scopes):
        return self.issue("refresh_token", token)

    def issue(self, grant, basis):
        access, refresh = secrets.token_hex(), secrets.token_hex()
        common = basis.model_dump(include={"client_id", "scopes", "resource"})
        end = int(time.time()) + LIFETIME + 1
        self.access[access] = AccessToken(token=access, expires_at=end, **common)
        self.refresh[refresh] = RefreshToken(token=refresh, **common)
        tokens = OAuthToken(access_token=access, refresh_token=refresh, expires_in=LIFETIME)
        print(json.dumps({"grant": grant} | tokens.model_dump()), flush=True)
        return tokens


settings = AuthSettings(
    issuer_url=ORIGIN,
    resource_server_url=f"{ORIGIN}/mcp",
    validate_token_resource=True,
    required_scopes=["notes"],
    client_registration_options=ClientRegistrationOptions(enabled=True),
)
server = MCPServer("notes", auth=settings, auth_server_provider=Provider())


@server.tool()
def search_notes(words: str) -> str:
    return f"found {words}"


address, identity = sys.argv[1:]
app = server.streamable_http_app(host=address)
uvicorn.run(app, host=address, port=8445, ssl_certfile=identity, log_level="warning")
