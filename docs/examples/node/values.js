// JavaScript values to and from payload.proto.

import { Node, Payload, TensorSpec } from "./protocol.js";

const LARGEST_INLINE_BYTES = 64 << 10;

// JavaScript has no array for the last two, so `data` holds their bits.
const ARRAYS = {
  float32: Float32Array,
  float64: Float64Array,
  int8: Int8Array,
  uint8: Uint8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  bool: Uint8Array,
  float16: Uint16Array,
  bfloat16: Uint16Array,
};

/** A typed array in row-major order, with a shape. */
export class Tensor {
  constructor(data, { shape = [data.length], dtype, requiresGrad = false } = {}) {
    this.dtype = dtype ?? Object.keys(ARRAYS).find((name) => data instanceof ARRAYS[name]);
    if (!ARRAYS[this.dtype] || !(data instanceof ARRAYS[this.dtype])) {
      throw new TypeError(`a ${data.constructor.name} cannot hold a tensor of dtype ${this.dtype}`);
    }
    if (product(shape) !== data.length) throw new RangeError(`${data.length} elements do not fill [${shape}]`);
    Object.assign(this, { data, shape, requiresGrad });
  }
}

/** A hold on a value that stays with the worker. */
export class Hold {
  constructor(number) {
    this.number = number;
  }
}

/** Returns the envelope's `payload`, `refs` and `payloadInBuffer`, and the bytes of its `buffers`. */
export function encode(root) {
  const [nodes, ints, floats, blobs, tensors, packed, buffers, refs] = Array.from({ length: 8 }, () => []);

  function add(node, list, item) {
    nodes.push(node);
    list?.push(item);
  }

  function row({ dtype, shape, requiresGrad, data }) {
    const bytes = Buffer.from(data.buffer, data.byteOffset, data.byteLength);
    const buffer = bytes.length > LARGEST_INLINE_BYTES ? buffers.push(bytes) : 0;
    if (!buffer) packed.push(bytes);
    return tensors.push(TensorSpec.serialize({ dtype, shape, requiresGrad, buffer })) - 1;
  }

  function write(value) {
    if (value === null || value === undefined) add(Node.NONE);
    else if (typeof value === "boolean") add(value ? Node.TRUE : Node.FALSE);
    else if (Number.isSafeInteger(value)) add(Node.INT, ints, value);
    else if (typeof value === "number") add(Node.FLOAT, floats, value);
    else if (typeof value === "bigint" && BigInt.asIntN(64, value) === value) add(Node.INT, ints, `${value}`);
    else if (typeof value === "string") add(Node.STR, blobs, Buffer.from(value));
    else if (value instanceof Uint8Array) add(Node.BYTES, blobs, value);
    else if (value instanceof Tensor) add(Node.TENSOR, ints, row(value));
    else if (value instanceof Hold) add(Node.REF, ints, refs.push({ hold: value.number, returning: true }) - 1);
    else if (Array.isArray(value)) {
      add(Node.LIST, ints, value.length);
      for (const item of value) write(item);
    } else if (value instanceof Map || value.constructor === Object) {
      const entries = value instanceof Map ? [...value] : Object.entries(value);
      add(Node.DICT, ints, entries.length);
      entries.flat().forEach(write);
    } else throw new TypeError(`cannot send a ${value.constructor?.name}`);
  }

  write(root);
  const fields = { nodes: Buffer.from(nodes), ints, floats, blobs, tensors, packed: Buffer.concat(packed) };
  const payload = Payload.serialize(fields);
  if (payload.length <= 4 * LARGEST_INLINE_BYTES) return { payload, buffers, refs };
  return { payloadInBuffer: true, buffers: [...buffers, payload], refs };
}

/** `buffers` are the envelope's, complete, and `refs` are what stands for its refs. */
export function decode(envelope, buffers, refs) {
  const payload = Payload.deserialize(envelope.payloadInBuffer ? buffers.at(-1) : Buffer.from(envelope.payload));
  if (!payload.nodes.length) return null;
  const tensors = readTensors(payload, buffers);
  const [node, int, float, blob] = [payload.nodes, payload.ints, payload.floats, payload.blobs].map((list) => {
    let next = 0;
    return () => list[next++];
  });
  const several = (readOne) => Array.from({ length: Number(int()) }, readOne);

  function read() {
    const kind = node();
    switch (kind) {
      case Node.NONE:
        return null;
      case Node.FALSE:
      case Node.TRUE:
        return kind === Node.TRUE;
      case Node.INT: {
        const digits = int();
        return Number.isSafeInteger(Number(digits)) ? Number(digits) : BigInt(digits);
      }
      case Node.FLOAT:
        return float();
      case Node.STR:
      case Node.DTYPE:
      case Node.DEVICE:
        return blob().toString();
      case Node.BYTES:
        return blob();
      case Node.LONG_BYTES:
        return Buffer.from(tensors[int()].data);
      case Node.LIST:
      case Node.TUPLE:
      case Node.SIZE:
        return several(read);
      case Node.SET:
      case Node.FROZEN_SET:
        return new Set(several(read));
      case Node.DICT: {
        const entries = several(() => [read(), read()]);
        return entries.every(([key]) => typeof key === "string") ? Object.fromEntries(entries) : new Map(entries);
      }
      case Node.TENSOR:
        return tensors[int()];
      case Node.REF:
        return refs[int()];
      default:
        throw new TypeError(`this client does not read ${Object.keys(Node).find((name) => Node[name] === kind)}`);
    }
  }

  return read();
}

function readTensors(payload, buffers) {
  const packed = payload.packedBuffer ? buffers[payload.packedBuffer - 1] : Buffer.from(payload.packed);
  let position = 0;
  return payload.tensors.map((row) => {
    const spec = TensorSpec.deserialize(row);
    const Typed = ARRAYS[spec.dtype];
    if (!Typed || spec.form !== "FORM_UNSPECIFIED") {
      throw new TypeError(`this client does not read tensors of ${spec.dtype} and ${spec.form}`);
    }
    const shape = spec.shape.map(Number);
    const rowMajor = shape.map((_, axis) => product(shape.slice(axis + 1)));
    const strides = spec.strides.length ? spec.strides.map(Number) : rowMajor;
    const span = product(shape) && shape.reduce((sum, length, axis) => sum + (length - 1) * strides[axis], 1);
    const size = span * Typed.BYTES_PER_ELEMENT;
    const start = spec.buffer ? Number(spec.offset) : position;
    if (!spec.buffer) position += size;
    let bytes = (spec.buffer ? buffers[spec.buffer - 1] : packed).subarray(start, start + size);
    if (!spec.buffer) bytes = new Uint8Array(bytes); // A copy, since packed data is not aligned.
    let data = new Typed(bytes.buffer, bytes.byteOffset, span);
    if (strides.some((stride, axis) => shape[axis] > 1 && stride !== rowMajor[axis])) {
      const stored = data;
      const offsetOf = (index) =>
        shape.reduce((sum, length, axis) => sum + (Math.floor(index / rowMajor[axis]) % length) * strides[axis], 0);
      data = Typed.from({ length: product(shape) }, (_, index) => stored[offsetOf(index)]);
    }
    return new Tensor(data, { shape, dtype: spec.dtype, requiresGrad: spec.requiresGrad });
  });
}

function product(numbers) {
  return numbers.reduce((a, b) => a * b, 1);
}
