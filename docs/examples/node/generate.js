// Prints text as ../generate_worker.py produces it:
//
//   npm ci && node generate.js 127.0.0.1:7070 "The best way to learn a language is" [MAX_TOKENS]

import { connect } from "./client.js";

const [address, prompt, maxTokens = "32"] = process.argv.slice(2);
if (prompt === undefined) {
  console.error("usage: node generate.js ADDRESS PROMPT [MAX_TOKENS]");
  process.exit(2);
}

const client = await connect(address);
try {
  process.stdout.write(prompt);
  for await (const piece of client.stream("generate", [prompt, Number(maxTokens)])) process.stdout.write(piece);
  process.stdout.write("\n");
} finally {
  client.close();
}
