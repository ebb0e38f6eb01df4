// A model and its streams. index.d.ts documents them.

import { Engine, failure, hex } from "./engine.js";
import { ReusedTensor, TENSOR_BYTES, described, readPorts, readTensors, writeTensors } from "./tensors.js";

const DIGEST = "model_digest";
const all = () => true,
  isState = (port) => port.isState,
  isFed = (port) => !port.isState;
const listed = (ports) => ports.map((port) => `'${port.name}'`).join(", ");

/** What a model and its streams share. Each model has an engine to itself, so its memory goes when it does. */
class Loaded {
  constructor(engine, bytes) {
    this.engine = engine;
    const copy = engine.allocate(bytes.length);
    engine.bytes.set(bytes, copy);
    this.handle = engine.create("leanlstm_load_bytes", copy, bytes.length);
    engine.c.free(copy);
    this.inputs = readPorts(engine, "leanlstm_input", this.handle);
    this.outputs = readPorts(engine, "leanlstm_output", this.handle);
    this.byName = new Map(this.inputs.map((port) => [port.name, port]));
    this.isShown = this.outputs.some(isFed) ? isFed : all;
    this.given = engine.allocate(this.inputs.length * TENSOR_BYTES);
    this.results = engine.allocate(this.outputs.length * TENSOR_BYTES);
    this.unreachable = new FinalizationRegistry(engine.c.leanlstm_stream_free);
  }

  /** As writeTensors, once `feeds` has just the names that are `wanted`. */
  write(feeds, wanted, spare) {
    const { inputs } = this;
    if (typeof feeds !== "object" || feeds === null) {
      throw new TypeError(`pass an object with a tensor for each of ${listed(inputs.filter(wanted))}`);
    }
    for (const name in feeds) {
      const port = this.byName.get(name);
      if (!port) throw new TypeError(`the model has no input '${name}'; its inputs are ${listed(inputs)}`);
      if (wanted(port)) continue;
      throw new TypeError(
        port.isState
          ? `the stream carries '${name}' itself; give its first value to model.stream`
          : `'${name}' is no state`,
      );
    }
    for (let at = 0; at < inputs.length; at++) {
      if (wanted(inputs[at]) && !(inputs[at].name in feeds)) {
        throw new TypeError(`the call lacks the input '${inputs[at].name}'; the inputs are ${listed(inputs)}`);
      }
    }
    return writeTensors(this.engine, this.given, inputs, wanted, feeds, spare);
  }

  call(run, handle) {
    this.engine.check(run(handle, this.given, this.inputs.length, this.results, this.outputs.length));
  }

  read(wanted) {
    return readTensors(this.engine, this.results, this.outputs, wanted);
  }

  stateOf(stream) {
    this.engine.check(this.engine.c.leanlstm_stream_state(stream, this.given, this.inputs.length));
    return readTensors(this.engine, this.given, this.inputs, isState);
  }

  /** A new stream of the C library. Zeros stand for what `state` leaves out. */
  open(state) {
    const { engine } = this,
      fresh = engine.create("leanlstm_stream_open", this.handle);
    if (!state) return fresh;
    const whole = { ...this.stateOf(fresh), ...state },
      digest = engine.c.leanlstm_model_digest(this.handle);
    engine.c.leanlstm_stream_free(fresh);
    if (DIGEST in whole && !this.byName.has(DIGEST)) {
      if (hex(whole[DIGEST]?.data ?? []) !== engine.text(digest)) {
        throw failure(
          "INVALID_ARGUMENT",
          `that state is of another model; if it does fit this one, leave out its '${DIGEST}'`,
        );
      }
      delete whole[DIGEST];
    }
    this.write(whole, isState);
    return engine.create("leanlstm_stream_resume", this.handle, digest, this.given, this.inputs.length);
  }
}

let handleOf;

class Stream {
  #loaded;
  #handle = 0;
  #first;
  #reused;
  #outputs;

  static {
    handleOf = (stream, loaded) => {
      if (!(stream instanceof Stream) || stream.#loaded !== loaded)
        throw new TypeError("that is no stream of this model");
      return stream.#live;
    };
  }

  constructor(loaded, handle, first) {
    this.#loaded = loaded;
    this.#first = first;
    this.#own(handle);
  }

  #own(handle) {
    this.free();
    this.#loaded.unreachable.register(this, (this.#handle = handle), this);
  }

  get #live() {
    if (!this.#handle) throw new TypeError("the stream has been freed");
    return this.#handle;
  }

  run(feeds) {
    const loaded = this.#loaded,
      handle = this.#live;
    loaded.write(feeds, isFed);
    loaded.call(loaded.engine.c.leanlstm_stream_run, handle);
    if (!this.#reused) this.#makeOutputs();
    for (let at = 0; at < this.#reused.length; at++) this.#reused[at].read(loaded.engine);
    return this.#outputs;
  }

  // Only now, since a stream that just takes part in steps needs none.
  #makeOutputs() {
    const { outputs, results, isShown } = this.#loaded,
      shown = outputs.filter(isShown);
    this.#reused = shown.map((port) => new ReusedTensor(results, outputs, outputs.indexOf(port)));
    this.#outputs = Object.freeze(Object.fromEntries(shown.map((port, at) => [port.name, this.#reused[at].tensor])));
  }

  get state() {
    const { engine, handle } = this.#loaded,
      digits = engine.text(engine.c.leanlstm_model_digest(handle));
    const data = Uint8Array.from(digits.match(/../g), (pair) => parseInt(pair, 16));
    return { [DIGEST]: { type: "uint8", data, dims: [data.length] }, ...this.#loaded.stateOf(this.#live) };
  }

  reset() {
    const { engine } = this.#loaded,
      handle = this.#live;
    this.#first ? this.#own(this.#loaded.open(this.#first)) : engine.check(engine.c.leanlstm_stream_reset(handle));
  }

  copy() {
    return new Stream(this.#loaded, this.#loaded.engine.create("leanlstm_stream_copy", this.#live), this.#first);
  }

  free() {
    this.#loaded.unreachable.unregister(this);
    this.#loaded.engine.c.leanlstm_stream_free(this.#handle);
    this.#handle = 0;
  }
}

export class Model {
  #loaded;

  static async of(module, bytes) {
    return new Model(new Loaded(await Engine.create(module), bytes));
  }

  constructor(loaded) {
    this.#loaded = loaded;
    this.inputs = Object.freeze(loaded.inputs.map(described));
    this.outputs = Object.freeze(loaded.outputs.map(described));
    this.instructionSet = loaded.engine.text(loaded.engine.c.leanlstm_model_instruction_set(loaded.handle));
  }

  run(feeds) {
    const loaded = this.#loaded;
    loaded.write(feeds, all);
    loaded.call(loaded.engine.c.leanlstm_run, loaded.handle);
    return loaded.read(all);
  }

  stream(state) {
    const handle = this.#loaded.open(state);
    return new Stream(this.#loaded, handle, state && this.#loaded.stateOf(handle));
  }

  step(streams, feeds) {
    const loaded = this.#loaded,
      { engine } = loaded,
      handles = Array.from(streams, (each) => handleOf(each, loaded));
    const list = loaded.write(feeds, isFed, 4 * handles.length);
    engine.words.set(handles, list >> 2);
    loaded.call((model, ...rest) => engine.c.leanlstm_step(model, list, handles.length, ...rest), loaded.handle);
    return loaded.read(loaded.isShown);
  }
}
