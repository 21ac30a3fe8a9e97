"""An HTTP front for generate_worker.py's replicas, which streams text as server-sent events. In this folder:

WORKERS=127.0.0.1:7070 uvicorn generate_http:app
curl -N 'http://127.0.0.1:8000/generate?prompt=Once+upon'
"""

import contextlib
import json
import os

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse

import aiorpc


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI):
    async with aiorpc.pool(os.environ["WORKERS"].split(",")) as pool:
        yield {"pool": pool}


app = FastAPI(lifespan=lifespan)


@app.get("/generate")
async def generate(request: Request, prompt: str, max_tokens: int = 32) -> StreamingResponse:
    # The status goes out with the first piece, so wait for that: an early error still gets its own.
    try:
        pieces = request.state.pool.stream("generate", prompt, max_tokens)
        first = await anext(pieces, "")
    except ValueError as error:
        raise HTTPException(400, str(error)) from None
    except (aiorpc.Disconnected, aiorpc.Overloaded):
        raise HTTPException(503, "no worker is free") from None

    async def events():
        async with pieces:  # If the reader leaves, this stops the worker's generator.
            yield f"data: {json.dumps(first)}\n\n"
            async for piece in pieces:
                yield f"data: {json.dumps(piece)}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")
