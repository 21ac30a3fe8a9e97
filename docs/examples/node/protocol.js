// Loads aiorpc's .proto files. In a copy of this folder, point AIORPC_PROTOS at them.

import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const protos = process.env.AIORPC_PROTOS ?? fileURLToPath(new URL("../../../protos", import.meta.url));

const definition = protoLoader.loadSync(["aiorpc/v1/worker.proto", "aiorpc/v1/payload.proto"], {
  includeDirs: [protos],
  longs: String, // A Number would round an int64.
  enums: String,
  defaults: true,
  oneofs: true,
});

export const { Worker } = grpc.loadPackageDefinition(definition).aiorpc.v1;
export const Payload = definition["aiorpc.v1.Payload"];
export const TensorSpec = definition["aiorpc.v1.TensorSpec"];

/** The numbers of payload.proto's `Node`, without the prefix: `Node.LIST`. */
export const Node = Object.fromEntries(
  definition["aiorpc.v1.Node"].type.value.map(({ name, number }) => [name.replace("NODE_", ""), number]),
);
