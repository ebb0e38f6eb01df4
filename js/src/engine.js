// One instance of the C library, with its own memory.

const STATUSES = ["OK", "INVALID_ARGUMENT", "CANNOT_READ", "INVALID_FILE", "OUT_OF_MEMORY", "INTERNAL_ERROR"];
const MOST_BYTES = 2 ** 31 - 1;
const RELAXED_DOT = [0xfd, 0x93, 0x02],
  BITSELECT_AND_NOP = [0xfd, 0x52, 0x01];
// A module of one function: unreachable, and then that instruction.
const PROBE = [0, 97, 115, 109, 1, 0, 0, 0, 1, 5, 1, 96, 0, 1, 123, 3, 2, 1, 0, 10, 8, 1, 6, 0, 0, ...RELAXED_DOT, 11];

// A host without relaxed SIMD would refuse the whole module. There, another instruction of the same type takes the place
// of the relaxed one. The engine's test of those kernels then fails, and it uses the plain ones.
export function compile(bytes, relaxedOffsets) {
  if (!WebAssembly.validate(new Uint8Array(PROBE))) {
    for (const offset of relaxedOffsets) bytes.set(BITSELECT_AND_NOP, offset);
  }
  return WebAssembly.compile(bytes);
}

export function failure(code, message) {
  return Object.assign(new Error(message), { code });
}

export class Engine {
  #staged = 0;
  #stagedBytes = 0;

  static async create(module) {
    const engine = new Engine();
    const noEnvironment = (count, size) => (engine.words[count >> 2] = engine.words[size >> 2] = 0);
    const { exports } = await WebAssembly.instantiate(module, {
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

  // An AudioWorklet has no TextDecoder.
  text(address) {
    return decodeURIComponent(hex(this.bytes.subarray(address, this.bytes.indexOf(0, address)), "%"));
  }
}

export function hex(bytes, prefix = "") {
  return Array.from(bytes, (byte) => prefix + byte.toString(16).padStart(2, "0")).join("");
}
