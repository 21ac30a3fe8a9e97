// Run by test_node.py, which serves the names that this calls.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { Tensor, connect } from "../../docs/examples/node/client.js";

const client = await connect(process.argv[2]);
after(() => client.close());

const floats = (...values) => new Tensor(Float32Array.from(values));

async function nothingIsLeft() {
  for (let stats; (stats = await client.stats()); ) {
    if (!stats.rrefs && !stats.graphs && !stats.calls_in_flight) return;
  }
}

test("values come back as they went", async () => {
  const values = [
    [null, true, -3, 2n ** 62n, 1.5, "naïve", Buffer.from("hi"), [[], {}], new Map([[1, { a: [2] }]])],
    "long ".repeat(1 << 20),
    Buffer.alloc(5 << 20, 7),
    Array.from({ length: 500 }, (_, index) => new Tensor(new Float64Array(512).fill(index))),
    new Tensor(Uint16Array.of(0x3f80), { shape: [], dtype: "bfloat16" }),
    null,
  ];
  for (const value of values) assert.deepEqual(await client.call("echo", [value]), value);
});

test("strided tensors arrive in row-major order", async () => {
  const rows = (await client.call("layouts")).map(({ data }) => [...data]);
  assert.deepEqual(rows, [[1], [0, 3, 1, 4, 2, 5], [3, 4, 5], [1, 1, 1], []]);
});

test("failures have a kind", async () => {
  await assert.rejects(client.call("missing"), { kind: "NOT_FOUND", maybeRan: false });
  await assert.rejects(client.call("fail"), { kind: "REMOTE", message: /ZeroDivisionError/, maybeRan: true });
  await assert.rejects(client.call("forever", [], { timeout: 0.01 }), { kind: "DEADLINE_EXCEEDED" });
});

test("refs go both ways", async () => {
  const [ref, value] = await client.call("wrap", [7]);
  assert.deepEqual([value, await ref.toHere(), await client.call("unwrap", [ref])], [7, 7, 7]);
  ref.release();
  await assert.rejects(ref.toHere(), { kind: "REF_LOST" });
  await nothingIsLeft();
});

test("a stream outruns its first credits, and leaving it closes the generator", async () => {
  let count = 0;
  for await (const item of client.stream("endless")) {
    assert.equal(item.data.at(-1), 1);
    if (++count === 40) break;
  }
  await nothingIsLeft();
});

test("gradients follow the order of inputs and outputs", async () => {
  const [a, b] = [2, 3].map((value) => new Tensor(Float32Array.of(value), { requiresGrad: true }));
  const recorded = await client.record("both", [a, b]);
  assert.deepEqual(await recorded.backward([floats(10), floats(1)]), [floats(31), floats(21)]);
  (await client.record("both", [a, b])).release();
  await nothingIsLeft();
});
