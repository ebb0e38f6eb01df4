// The engine is part of the source, since an AudioWorklet cannot fetch it, and so that bundlers need no setting.

import { loader } from "./loading.js";
import { base64, relaxedOffsets } from "./wasm.js";

const DIGITS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

// An AudioWorklet has no atob either.
function decoded(text) {
  const values = new Uint8Array(128),
    bytes = new Uint8Array(text.length * 0.75);
  for (let at = 0; at < DIGITS.length; at++) values[DIGITS.charCodeAt(at)] = at;
  for (let at = 0, to = 0; at < text.length; at += 4) {
    const high = (values[text.charCodeAt(at)] << 6) | values[text.charCodeAt(at + 1)];
    const low = (values[text.charCodeAt(at + 2)] << 6) | values[text.charCodeAt(at + 3)];
    bytes[to++] = high >> 4;
    bytes[to++] = (high << 4) | (low >> 8);
    bytes[to++] = low;
  }
  return bytes.subarray(0, bytes.length - text.endsWith("=") - text.endsWith("=="));
}

export const load = loader(() => [decoded(base64), relaxedOffsets]);
