"""An OpenAI-style server on loopback whose replies a test writes, chunk by chunk if it likes."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager

from aiohttp import web


def chunk(text=None, finish=None, count=None, **delta):
    choice = {"delta": delta} if delta else {"text": text or ""}
    return {"choices": [choice | {"finish_reason": finish}]} | ({} if count is None else usage(count))


def usage(count, **more):
    return {"usage": {"prompt_tokens": 5, "completion_tokens": count, **more}}


def words(count, finish="length"):
    return [*[chunk(" a")] * count, chunk(finish=finish), {"choices": [], **usage(count)}]


def wire(events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"


def refusal(status, message=""):
    return web.json_response({"error": {"message": message}}, status=status, headers={"Retry-After": "0"})


async def forever():
    await asyncio.Event().wait()


@contextmanager
def scripted_api(respond, owner=None):
    """`respond(body)`, or its coroutine, gives a response, a dict, a list of events, or an async iterator of
    text. Yields the address, and the list of the bodies that came. With an `owner`, it lists a model.
    """
    bodies = []

    async def handle(request):
        if request.method == "GET":
            return web.json_response({"data": [{"id": "m", "owned_by": owner}]}, status=200 if owner else 404)
        bodies.append(body := await request.json())
        reply = respond(body)
        reply = await reply if asyncio.iscoroutine(reply) else reply
        if reply is None:
            request.transport.close()
        if isinstance(reply, dict | list):
            return web.Response(text=json.dumps(reply) if isinstance(reply, dict) else wire(reply))
        if not hasattr(reply, "__aiter__"):
            return reply or web.Response()
        await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
        async for text in reply:
            await response.write(text.encode())
        return response

    async def serve(listener):
        runner = web.ServerRunner(web.Server(handle, handler_cancellation=True), shutdown_timeout=0.01)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=4096).start()
        await stop.wait()
        await runner.cleanup()

    loop, stop = asyncio.new_event_loop(), asyncio.Event()
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        (thread := threading.Thread(target=loop.run_until_complete, args=(serve(listener),))).start()
        try:
            yield url, bodies
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()
            loop.close()
