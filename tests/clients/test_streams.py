"""gRPC, WebSocket and a browser."""

import asyncio
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from websockets.asyncio.client import connect

from origins.web import Response
from world import GRPC_ADDRESS, PROGRAMS, REAL_KEY, eventually

# The suite is root in its namespaces, where Chromium will not start with its own sandbox.
CHROMIUM = """chromium --headless --no-sandbox --disable-gpu --no-first-run --disable-sync
    --disable-background-networking --disable-component-update""".replace("\n", "")


@pytest.fixture(scope="module")
def grpc_origin(world):
    def checked(answer):
        def handler(request, context):
            if dict(context.invocation_metadata()).get("authorization") != f"Bearer {REAL_KEY}":
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "no key")
            return answer(request)

        return handler

    methods = {
        "Unary": grpc.unary_unary_rpc_method_handler(checked(bytes)),
        "Upload": grpc.stream_unary_rpc_method_handler(checked(b"".join)),
        "Download": grpc.unary_stream_rpc_method_handler(checked(lambda note: iter([note] * 3))),
        "Talk": grpc.stream_stream_rpc_method_handler(checked(iter)),
    }
    server = grpc.server(
        ThreadPoolExecutor(), [grpc.method_handlers_generic_handler("Echo", methods)]
    )
    leaf = world.root_ca.issue_cert("grpc.echo.test")
    identity = leaf.private_key_pem.bytes(), leaf.cert_chain_pems[0].bytes()
    server.add_secure_port(f"{GRPC_ADDRESS}:443", grpc.ssl_server_credentials([identity]))
    server.start()
    yield
    server.stop(0).wait()


def test_grpc_in_all_four_shapes(grpc_origin, any_sandbox):
    assert any_sandbox.run(f"python {PROGRAMS}/grpc_calls.py") == "UNAUTHENTICATED no key\n"


@pytest.mark.parametrize(
    ("method", "sent", "answered"),
    [("Unary", "a", "a"), ("Upload", "ab", "b"), ("Download", "a", "aaa"), ("Talk", "ab", "ab")],
)
def test_grpcurl(grpc_origin, sandbox, method, sent, answered):
    notes = "".join(json.dumps({"text": text}) for text in sent)
    output = sandbox.run(f"""
        grpcurl -import-path {PROGRAMS} -proto echo.proto -H "authorization: Bearer $ECHO_KEY" \
            -d '{notes}' grpc.echo.test:443 Echo/{method}
    """)
    assert "".join(output.split()) == "".join(f'{{"text":"{text}"}}' for text in answered)


async def echo_socket(request):
    async for message in request.socket:
        await request.socket.send(f"{message} {request.query}")


def test_node_websocket(world, any_sandbox):
    seen = world.serve("cdp.browser.test", echo_socket)
    output = any_sandbox.run("""node -e '
        const socket = new WebSocket("wss://cdp.browser.test/?token=" + process.env.BROWSER_KEY);
        socket.onopen = () => socket.send("hello");
        socket.onmessage = (event) => { console.log(event.data); socket.close(); };'
    """)
    assert output.startswith("hello token=")
    assert seen[0].query == f"token={REAL_KEY}"


@pytest.fixture(scope="module")
def remote_browser(tmp_path_factory):
    home = tmp_path_factory.mktemp("browser")
    command = [*CHROMIUM.split(), "--remote-debugging-port=0", f"--user-data-dir={home}"]
    with subprocess.Popen(["env", f"HOME={home}", *command], stderr=subprocess.DEVNULL) as browser:
        announced = home / "DevToolsActivePort"
        port, path = eventually(lambda: announced.exists() and announced.read_text().split())
        yield f"ws://127.0.0.1:{port}{path}"
        browser.terminate()


def test_devtools_protocol(world, remote_browser, sandbox):
    async def relay(request):
        async def copy(source, target):
            async for message in source:
                await target.send(message)

        async with connect(remote_browser, max_size=None) as browser:
            answers = asyncio.create_task(copy(browser, request.socket))
            await copy(request.socket, browser)
            answers.cancel()

    seen = world.serve("cdp.browser.test", relay)
    assert sandbox.run(f"python {PROGRAMS}/devtools.py") == "20000000 iVBOR\n"
    assert seen[0].query == f"token={REAL_KEY}"


def check_browsing(world, sandbox):
    def site(request):
        page = b'<script src="/app.js"></script><script src="https://other.test/ad.js"></script>'
        body = page if request.path == "/" else b"document.write('from ' + 'the script')"
        return Response(body, headers={"content-type": "text/html", "alt-svc": 'h3=":443"'})

    world.serve("www.echo.test", site)
    refused = world.serve("other.test", site)
    page = sandbox.run(f"{CHROMIUM} --dump-dom https://www.echo.test/")
    assert "from the script" in page
    assert refused == []


def test_chromium(world, new_sandbox):
    sandbox = new_sandbox(trusting_image=True, by_address=True)
    check_browsing(world, sandbox)
    sandbox.record(host="other.test", decision="deny")


def test_chromium_inside_postern_run(world, run_sandbox):
    check_browsing(world, run_sandbox)
