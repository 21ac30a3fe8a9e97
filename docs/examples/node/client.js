// An aiorpc client: calls, streams, references and gradients.

import { randomBytes } from "node:crypto";
import { Connection, RpcError, deferred } from "./connection.js";
import { Hold, decode, encode } from "./values.js";

export { RpcError } from "./connection.js";
export { Tensor } from "./values.js";

const STREAM_WINDOW = 16;

/** `options` are `token` (default: AIORPC_TOKEN) and grpc-js's `credentials`. */
export async function connect(address, options = {}) {
  const client = new Client(address, options);
  await client.opened;
  return client;
}

/** Each kind of call takes an array of arguments, and then `{ kwargs, timeout (seconds), signal }`. */
class Client {
  #connection;
  #pending = new Map(); // Request number -> { resolve, reject, onItem }.
  #lastNumber = -1;

  constructor(address, options) {
    this.#connection = new Connection(address, options, {
      onEnvelope: (envelope, buffers) => this.#onEnvelope(envelope, buffers),
      onEnd: (error) => this.#pending.forEach(({ reject }) => reject(error)),
    });
    this.opened = this.#connection.opened;
  }

  async call(name, args, options) {
    return (await this.request({ name }, args, options).reply).value;
  }

  /** Like `call`, but the result stays with the worker. The ref can be used at once. */
  remote(name, args, options) {
    const hold = this.#nextNumber();
    // If the request fails, every use of the ref says so.
    this.request({ name, hold, refId: randomBytes(16) }, args, options).reply.catch(() => {});
    return new RRef(hold, this);
  }

  /** Iterates over what a generator yields. Leaving the loop closes the generator. */
  async *stream(name, args, options) {
    const items = [];
    let [changed, ended] = [deferred(), false];
    const onItem = (item) => {
      item.catch(() => {}); // It is awaited in its turn, unless the loop is left first.
      items.push(item);
      changed.resolve();
    };
    const request = { operation: "OPERATION_STREAM", name, credit: STREAM_WINDOW };
    const { id, reply } = this.request(request, args, { ...options, onItem });
    const onEnd = () => {
      ended = true;
      changed.resolve();
    };
    reply.then(onEnd, onEnd);
    try {
      while (items.length || !ended) {
        if (items.length) {
          yield await items.shift();
          if (!ended) this.#connection.send({ id, credit: { items: 1 } });
        } else await (changed = deferred()).promise;
      }
      await reply;
    } finally {
      this.#cancel(id);
    }
  }

  /**
   * Like `call`, but the worker keeps the autograd graph. `backward` takes a gradient for each output that
   * has `requiresGrad`, and returns one for each such input. Call it or `release`, once.
   */
  async record(name, args, options) {
    const { id, reply } = this.request({ name, grad: "GRAD_MODE_RECORD" }, args, options);
    const { value, held } = await reply;
    const backward = async (gradients) => {
      if (!held) throw new Error(`the result of ${name} has no gradient; is it exposed with grad=True?`);
      const settings = { passId: randomBytes(16), accumulate: false };
      const pass = this.request({ operation: "OPERATION_BACKWARD", target: id, backward: settings }, gradients);
      const result = await pass.reply.finally(() => this.release(id, pass.id));
      return result.value[0];
    };
    return { value, backward, release: () => this.release(id) };
  }

  async stats() {
    return (await this.request({ operation: "OPERATION_STATS" }).reply).value;
  }

  close() {
    this.#connection.close();
  }

  /** Sends a `Request`. Returns its `id`, and its `reply`: a promise of `{ value, held }`. */
  request(request, args = [], { kwargs, timeout, signal, onItem } = {}) {
    signal?.throwIfAborted();
    if (this.#connection.ended) throw new RpcError({ kind: "DISCONNECTED", message: this.#connection.ended.message });
    const id = this.#nextNumber();
    const message = encode(kwargs ? [...args, kwargs] : args);
    this.#connection.send({ id, request: { ...request, keywords: !!kwargs, scope: { timeout } }, ...message });
    const { promise, resolve, reject } = deferred();
    this.#pending.set(id, { resolve, reject, onItem });
    const cancel = () => this.#cancel(id);
    signal?.addEventListener("abort", cancel);
    return { id, reply: promise.finally(() => signal?.removeEventListener("abort", cancel)) };
  }

  release(...holds) {
    this.#connection.send({ release: { holds } });
  }

  #nextNumber() {
    return (this.#lastNumber += 2); // The client's numbers are odd.
  }

  #cancel(id) {
    if (this.#pending.has(id)) this.#connection.send({ id, cancel: {} });
  }

  #onEnvelope(envelope, buffers) {
    const { request, reply, item } = envelope;
    const id = Number(envelope.id);
    if (request) {
      const failure = { kind: "FAILURE_KIND_UNAUTHORIZED", message: "this client serves nothing" };
      this.#connection.send({ id, reply: { failure } });
    } else if (item) {
      this.#pending.get(id).onItem(this.#valueOf(envelope, buffers));
    } else if (reply) {
      const { resolve, reject } = this.#pending.get(id);
      this.#pending.delete(id);
      if (reply.failure) reject(new RpcError(reply.failure));
      else this.#valueOf(envelope, buffers).then((value) => resolve({ value, held: reply.held }), reject);
    }
  }

  async #valueOf(envelope, buffers) {
    const refs = envelope.refs.map(({ hold }) => new RRef(Number(hold), this));
    try {
      const values = envelope.refs.map(({ byValue }, index) =>
        byValue ? refs[index].toHere().finally(() => refs[index].release()) : refs[index],
      );
      return decode(envelope, ...(await Promise.all([buffers, Promise.all(values)])));
    } catch (error) {
      refs.forEach((ref) => ref.release());
      throw error;
    }
  }
}

/** A value that stays with the worker until `release`, or until the client closes. */
class RRef extends Hold {
  #client;

  constructor(number, client) {
    super(number);
    this.#client = client;
  }

  async call(method, args, options) {
    return (await this.#client.request({ target: this.number, name: method }, args, options).reply).value;
  }

  async toHere(options) {
    return (await this.#client.request({ target: this.number, operation: "OPERATION_FETCH" }, [], options).reply).value;
  }

  release() {
    this.#client.release(this.number);
  }
}
