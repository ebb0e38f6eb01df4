// What write_cases.py wrote.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";

const ARRAYS = { float32: Float32Array, int32: Int32Array, int64: BigInt64Array, bool: Uint8Array, uint8: Uint8Array };

export const ROOT = join(import.meta.dirname, "../..");
export const FOLDER = join(ROOT, "build/wasm/cases");
export const modelPath = (name) => join(FOLDER, `${name}.safetensors`);

function revive(_, each) {
  if (each?.base64 === undefined) return each;
  return {
    type: each.type,
    data: new ARRAYS[each.type](new Uint8Array(Buffer.from(each.base64, "base64")).buffer),
    dims: each.dims,
  };
}

export const recorded = (name) => JSON.parse(readFileSync(join(FOLDER, `${name}.json`), "utf8"), revive);
export const sr = { data: BigInt64Array.of(16000n), dims: [] };

/** Floats may differ by a last bit, as two C libraries' sines do. */
export function assertSame(found, expected, name) {
  assert.deepEqual(
    [found.type, found.dims, found.data.length],
    [expected.type, expected.dims, expected.data.length],
    name,
  );
  expected.data.forEach((wanted, at) => {
    const apart = expected.type === "float32" ? Math.abs(found.data[at] - wanted) / (1 + Math.abs(wanted)) : 1;
    if (!Object.is(found.data[at], wanted) && !(apart < 1e-6))
      assert.fail(`${name} has ${found.data[at]} at ${at}, not ${wanted}`);
  });
}
