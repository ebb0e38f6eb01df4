// What Node imports, unless a bundler has been at it. It reads wasm.js as data, which is 20 ms quicker than running it.

import { loader } from "./loading.js";

export const load = loader(() => {
  const text = process.getBuiltinModule("node:fs").readFileSync(new URL("wasm.js", import.meta.url), "latin1");
  const [, base64, rest] = text.split('"');
  return [Buffer.from(base64, "base64"), rest.match(/\d+/g).map(Number)];
});
