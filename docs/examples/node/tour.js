// Everything that client.js does, against ../tour_worker.py:
//
//   npm ci && node tour.js 127.0.0.1:7070

import { Tensor, connect } from "./client.js";

const client = await connect(process.argv[2] ?? "127.0.0.1:7070");
try {
  // A large tensor goes both ways in chunks.
  const large = new Float32Array(16 << 20).map((_, index) => index);
  const doubled = await client.call("scale", [new Tensor(large, { shape: [4096, 4096] })]);
  const right = doubled.data.every((value, index) => value === 2 * large[index]);
  console.log(`chunks: ${doubled.data.byteLength >> 20} MiB of shape [${doubled.shape}], all doubled: ${right}`);

  // Calls do not wait for one another.
  const one = new Tensor(Float32Array.of(1));
  const calls = Array.from({ length: 1000 }, (_, by) => client.call("scale", [one], { kwargs: { by } }));
  const sum = (await Promise.all(calls)).reduce((total, result) => total + result.data[0], 0);
  console.log(`pipelining: ${calls.length} results add up to ${sum}`);

  // An object stays with the worker, and its methods run in order.
  const counter = client.remote("Counter", [10]);
  const totals = await Promise.all([counter.call("add", [1]), counter.call("add", [2])]);
  const before = (await client.stats()).rrefs;
  counter.release();
  console.log(`ref: totals ${totals}; the worker held ${before} and now holds ${(await client.stats()).rrefs}`);

  // Cancelling a call stops its handler.
  const controller = new AbortController();
  const nap = client.call("nap", [3600], { signal: controller.signal });
  controller.abort();
  console.log(`cancel: ${await nap.catch((error) => error.kind)}`);

  const items = [];
  for await (const item of client.stream("countdown", [3])) items.push(item);
  console.log(`stream: ${items}`);

  // The worker keeps a recorded call's graph until its backward pass.
  const x = new Tensor(Float32Array.of(1, 2, 3), { requiresGrad: true });
  const energy = await client.record("energy", [x]);
  const [gradient] = await energy.backward([new Tensor(Float32Array.of(1), { shape: [] })]);
  console.log(`gradient: of ${energy.value.data} is ${gradient.data}`);
} finally {
  client.close();
}
