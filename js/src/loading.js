import { compile, failure } from "./engine.js";
import { Model } from "./model.js";

async function download(url) {
  // An import of "node:fs" would trouble bundlers.
  const files = globalThis.process?.getBuiltinModule?.("node:fs");
  if (files && !/^(https?|data|blob):/.test(url))
    return files.readFileSync(url.startsWith("file:") ? new URL(url) : url);
  if (!globalThis.fetch) throw new Error("there is no fetch here, so pass the bytes");
  const response = await fetch(url);
  if (!response.ok) throw new Error(`the server answered ${response.status}`);
  return new Uint8Array(await response.arrayBuffer());
}

async function bytesOf(source) {
  if (ArrayBuffer.isView(source)) return new Uint8Array(source.buffer, source.byteOffset, source.byteLength).slice();
  if (source?.[Symbol.toStringTag]?.endsWith("ArrayBuffer")) return new Uint8Array(source).slice();
  if (source?.arrayBuffer) return new Uint8Array(await source.arrayBuffer());
  const url = source?.href ?? source;
  if (typeof url !== "string") throw new TypeError("load takes the bytes of a saved Model, or its URL");
  return download(url).catch((cause) => {
    throw Object.assign(failure("CANNOT_READ", `cannot read ${url}: ${cause.message}`), { cause });
  });
}

/** Makes `load`. `unpack` gives the engine's bytes, and the places of its relaxed instructions. */
export function loader(unpack) {
  let module;
  return async (source) => {
    const bytes = bytesOf(source);
    return Model.of(...(await Promise.all([(module ??= compile(...unpack())), bytes])));
  };
}
