// One `Exchange` stream: the greeting, envelopes and chunks. exchange.proto is the specification.

import grpc from "@grpc/grpc-js";
import { Worker } from "./protocol.js";

const CHUNK_BYTES = 256 << 10;
const BATCH_BYTES = 256 << 10;

export class RpcError extends Error {
  /** `kind` is a `FailureKind` without its prefix, such as "NOT_FOUND". */
  constructor({ kind, message, maybeRan = false, typeName = "", traceback = "" }) {
    super(typeName ? `${typeName}: ${message}` : message);
    Object.assign(this, { name: "RpcError", kind: kind.replace("FAILURE_KIND_", ""), maybeRan, traceback });
  }
}

export class Connection {
  /** The `RpcError` that ended the stream. */
  ended = null;

  #stub;
  #stream;
  #opening = deferred();
  #listener;
  #envelopes = []; // To send.
  #transfers = []; // To send: { id, bytes }.
  #filling = new Map(); // To receive: buffer id -> { bytes, filled, done }.
  #bufferIds = 0;
  #writing = false;

  /** `listener.onEnvelope(envelope, buffers)` gets the buffers as a promise; `onEnd(error)` comes last. */
  constructor(address, { token = process.env.AIORPC_TOKEN, credentials }, listener) {
    this.#listener = listener;
    this.#stub = new Worker(address, credentials ?? grpc.credentials.createInsecure(), {
      "grpc-node.flow_control_window": 16 << 20, // The default of 64 KiB is slow for tensors.
      "grpc.enable_retries": 0,
      "grpc.enable_http_proxy": 0,
    });
    const metadata = new grpc.Metadata();
    if (token) metadata.set("authorization", `Bearer ${token}`);
    this.#stream = this.#stub.Exchange(metadata);
    this.#stream.on("data", (frame) => this.#onFrame(frame));
    this.#stream.on("error", ({ code, details }) => {
      const kind = code === grpc.status.UNAUTHENTICATED ? "UNAUTHORIZED" : "DISCONNECTED";
      this.#end({ kind, message: details, maybeRan: true });
    });
    this.#stream.on("end", () => this.#end({ kind: "DISCONNECTED", message: "the stream ended", maybeRan: true }));
  }

  /** A promise of the worker's hello. */
  get opened() {
    return this.#opening.promise;
  }

  /** `buffers` are not copied, so leave them alone until the reply. */
  send({ buffers = [], ...envelope }) {
    envelope.buffers = buffers.map((bytes) => {
      const id = ++this.#bufferIds;
      this.#transfers.push({ id, bytes });
      return { id, size: bytes.length };
    });
    this.#envelopes.push(envelope);
    if (!this.#writing) {
      this.#writing = true;
      queueMicrotask(() => this.#write()); // What is sent in one go shares a frame.
    }
  }

  close() {
    this.#end({ kind: "DISCONNECTED", message: "the client is closed", maybeRan: true });
  }

  // Envelopes go before chunks, so a small call overtakes a large one.
  #write() {
    while (!this.ended && (this.#envelopes.length || this.#transfers.length)) {
      if (!this.#stream.write(this.#envelopes.length ? this.#nextBatch() : this.#nextChunk())) {
        this.#stream.once("drain", () => this.#write());
        return;
      }
    }
    this.#writing = false;
  }

  #nextBatch() {
    let [count, size] = [0, 0];
    while (count < this.#envelopes.length && size < BATCH_BYTES) {
      const { payload, buffers, refs } = this.#envelopes[count++];
      size += 1024 + (payload?.length ?? 0) + 32 * (buffers.length + (refs?.length ?? 0));
    }
    return { envelopes: this.#envelopes.splice(0, count) };
  }

  #nextChunk() {
    const { id, bytes } = this.#transfers.shift();
    if (bytes.length > CHUNK_BYTES) this.#transfers.unshift({ id, bytes: bytes.subarray(CHUNK_BYTES) });
    return { buffer: id, chunk: bytes.subarray(0, CHUNK_BYTES) };
  }

  #onFrame({ envelopes, buffer, chunk }) {
    envelopes.forEach((envelope) => this.#onEnvelope(envelope));
    const target = this.#filling.get(buffer);
    if (!target) return;
    target.filled += chunk.copy(target.bytes, target.filled);
    if (target.filled === target.bytes.length) {
      this.#filling.delete(buffer);
      target.done.resolve(target.bytes);
    }
  }

  #onEnvelope(envelope) {
    if (this.ended) return;
    const { hello, goodbye } = envelope;
    if (hello?.version === 1) {
      this.send({ hello: { version: 1 } });
      this.#opening.resolve(hello);
    } else if (hello) {
      this.#end({ kind: "PROTOCOL", message: `the worker speaks version ${hello.version}` });
    } else if (goodbye?.closing) {
      this.#end(goodbye.failure ?? { kind: "DISCONNECTED", message: "the worker has shut down" });
    } else if (!goodbye) {
      const buffers = Promise.all(envelope.buffers.map((buffer) => this.#expect(buffer)));
      buffers.catch(() => {}); // A cancelled call no longer waits for its buffers.
      this.#listener.onEnvelope(envelope, buffers);
    }
  }

  #expect({ id, size }) {
    const bytes = Buffer.alloc(Number(size));
    if (!bytes.length) return bytes;
    const done = deferred();
    this.#filling.set(id, { bytes, filled: 0, done });
    return done.promise;
  }

  #end(failure) {
    if (this.ended) return;
    this.ended = new RpcError(failure);
    this.#stream.cancel();
    this.#stub.close();
    this.#opening.reject(this.ended);
    const cutOff = new RpcError({ ...failure, maybeRan: true });
    this.#filling.forEach(({ done }) => done.reject(cutOff));
    this.#listener.onEnd(this.ended);
  }
}

export function deferred() {
  const parts = {};
  parts.promise = new Promise((resolve, reject) => Object.assign(parts, { resolve, reject }));
  return parts;
}
