// One instance of the C library, with its own memory. An AudioWorklet has no fetch, atob or TextDecoder, so the module
// is part of the source, and nothing here needs those.

import { base64, relaxedOffsets } from "./wasm.js";

const STATUSES = ["OK", "INVALID_ARGUMENT", "CANNOT_READ", "INVALID_FILE", "OUT_OF_MEMORY", "INTERNAL_ERROR"];
const DIGITS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
const BITSELECT_AND_NOP = [0xfd, 0x52, 0x01];
const MOST_BYTES = 2 ** 31 - 1;

let compiled;

function decoded(text) {
  const values = new Uint8Array(128);
  for (let at = 0; at < DIGITS.length; at++) values[DIGITS.charCodeAt(at)] = at;
  const bytes = new Uint8Array(text.length * 0.75);
  for (let at = 0, to = 0; at < text.length; at += 4) {
    const high = (values[text.charCodeAt(at)] << 6) | values[text.charCodeAt(at + 1)];
    const low = (values[text.charCodeAt(at + 2)] << 6) | values[text.charCodeAt(at + 3)];
    bytes[to++] = high >> 4;
    bytes[to++] = (high << 4) | (low >> 8);
    bytes[to++] = low;
  }
  return bytes.subarray(0, bytes.length - text.endsWith("=") - text.endsWith("=="));
}

// A host without relaxed SIMD refuses the whole module. There, another instruction of the same type takes the place of
// the relaxed one. The engine's test of those kernels then fails, and it uses the plain ones.
async function compile() {
  const bytes = decoded(base64);
  try {
    return await WebAssembly.compile(bytes);
  } catch {
    for (const offset of relaxedOffsets) bytes.set(BITSELECT_AND_NOP, offset);
    return WebAssembly.compile(bytes);
  }
}

export function failure(code, message) {
  return Object.assign(new Error(message), { code });
}

export class Engine {
  #staged = 0;
  #stagedBytes = 0;

  static async create() {
    const engine = new Engine();
    const noEnvironment = (count, size) => (engine.words[count >> 2] = engine.words[size >> 2] = 0);
    const { exports } = await WebAssembly.instantiate(await (compiled ??= compile()), {
      env: { emscripten_notify_memory_growth: () => engine.#view() },
      // Only worker threads read the clock, and there are none.
      wasi_snapshot_preview1: { environ_sizes_get: noEnvironment, environ_get: () => 0, clock_time_get: () => 0 },
    });
    engine.c = exports;
    engine.#view();
    exports._initialize();
    engine.result = engine.allocate(4);
    return engine;
  }

  // Growth detaches the earlier views, so read these afresh after every call of the library.
  #view() {
    const { buffer } = this.c.memory;
    this.bytes = new Uint8Array(buffer);
    this.words = new Int32Array(buffer);
    this.views = [null, new Float32Array(buffer), this.words, new BigInt64Array(buffer), this.bytes];
  }

  allocate(bytes) {
    const address = bytes <= MOST_BYTES && this.c.malloc(bytes || 1);
    if (!address) throw failure("OUT_OF_MEMORY", "there is not enough memory");
    return address;
  }

  /** Memory for the arguments of one call. */
  stage(bytes) {
    if (bytes > this.#stagedBytes) {
      const larger = this.allocate(bytes);
      this.c.free(this.#staged);
      this.#staged = larger;
      this.#stagedBytes = bytes;
    }
    return this.#staged;
  }

  check(status) {
    if (status) throw failure(STATUSES[status], this.text(this.c.leanlstm_error_message()));
  }

  /** Calls a function whose last argument receives a new object. */
  create(name, ...given) {
    this.check(this.c[name](...given, this.result));
    return this.words[this.result >> 2];
  }

  text(address) {
    return decodeURIComponent(hex(this.bytes.subarray(address, this.bytes.indexOf(0, address)), "%"));
  }
}

export function hex(bytes, prefix = "") {
  return Array.from(bytes, (byte) => prefix + byte.toString(16).padStart(2, "0")).join("");
}
