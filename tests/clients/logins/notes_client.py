"""The official SDK's client. It knows a placeholder, and nothing of OAuth."""

import asyncio
import os

from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared._httpx_utils import create_mcp_http_client


async def main():
    http = create_mcp_http_client({"authorization": f"Bearer {os.environ['NOTES_TOKEN']}"})
    transport = streamable_http_client("https://mcp.logins.test:8445/mcp", http_client=http)
    async with http, Client(transport) as client:
        print((await client.call_tool("search_notes", {"words": "milk"})).content[0].text)


asyncio.run(main())
