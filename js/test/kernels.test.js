import assert from "node:assert/strict";
import { test } from "node:test";
import { assertSame, modelPath, recorded } from "./cases.js";

const calls = Object.entries(recorded("calls"));

async function runAll(load) {
  assert.ok(calls.length > 400);
  for (const [name, { feeds, outputs }] of calls) {
    const model = await load(modelPath(name));
    for (const found of [model.run(feeds), model.stream().run(feeds)]) {
      assert.deepEqual(Object.keys(found), Object.keys(outputs));
      for (const key in outputs) assertSame(found[key], outputs[key], `${key} of ${name}`);
    }
  }
  return (await load(modelPath("detector"))).instructionSet;
}

test("every kind of layer and operator gives the native numbers", async () => {
  const { load } = await import("../src/node.js");
  const hasRelaxed = parseInt(process.versions.node) >= 22;
  assert.match(await runAll(load), hasRelaxed ? /^relaxed/ : /^simd128$/);
});

test("so it does on a host without relaxed SIMD, and through the entry for browsers", async (context) => {
  context.mock.method(WebAssembly, "validate", () => false);
  assert.equal(await runAll((await import("../src/index.js")).load), "simd128");
});
