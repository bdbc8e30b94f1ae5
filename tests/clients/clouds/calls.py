"""Calls Vertex AI with an SDK and its default settings, and prints each answer's text."""

import os
import sys

# At the gateway there is no metadata server, so the program passes the token on.
AT_GATEWAY = "GCE_METADATA_HOST" not in os.environ
TOKEN = os.environ["CLOUDSDK_AUTH_ACCESS_TOKEN"]
PROMPT = "Hi " * int(os.environ.get("WORDS", "1"))


def claude():
    from anthropic import AnthropicVertex

    client = AnthropicVertex(access_token=TOKEN) if AT_GATEWAY else AnthropicVertex()
    messages = [{"role": "user", "content": PROMPT}]
    call = {"model": os.environ.get("MODEL", "claude-haiku-4-5@20251001"), "messages": messages}
    yield client.messages.create(**call, max_tokens=1000).content[0].text
    with client.messages.stream(**call, max_tokens=1000) as stream:
        yield stream.get_final_text()
    assert client.messages.count_tokens(**call).input_tokens > 0


def gemini():
    from google.genai import Client
    from google.oauth2.credentials import Credentials

    pinned = {"vertexai": True, "project": "acme-prod", "location": "global"}
    client = Client(credentials=Credentials(TOKEN), **pinned) if AT_GATEWAY else Client()
    call = {"model": "gemini-3.5-flash-lite", "contents": PROMPT}
    yield client.models.generate_content(**call).text
    yield "".join(chunk.text for chunk in client.models.generate_content_stream(**call))
    assert client.models.count_tokens(**call).total_tokens > 0


for text in globals()[sys.argv[1]]():
    print(text)
