// Tensors on their way to and from the structs of leanlstm.h. A stream's calls pass through here, so the loops are of
// the kinds that allocate nothing.

import { failure } from "./engine.js";

export const TENSOR_BYTES = 80;
const MOST_AXES = 8;
// The words of a leanlstm_tensor and of a leanlstm_port. Each size takes two.
const DATA = 0,
  NAME = 0,
  TYPE = 1,
  RANK = 2,
  SHAPE = 4,
  STATE = 20;
const TYPES = [null, "float32", "int32", "int64", "bool"];
const ARRAYS = [null, Float32Array, Int32Array, BigInt64Array, Uint8Array];

/** The inputs or the outputs of a model, as the function of that name gives them. */
export function readPorts(engine, name, model) {
  const ports = [];
  for (let address; (address = engine.c[name](model, ports.length));) {
    const word = (at) => engine.words[(address >> 2) + at];
    const size = (_, axis) => (word(SHAPE + 2 * axis + 1) < 0 ? null : word(SHAPE + 2 * axis) >>> 0);
    const dims = word(RANK) < 0 ? null : Object.freeze(Array.from({ length: word(RANK) }, size));
    ports.push({ name: engine.text(word(NAME)), code: word(TYPE), dims, isState: word(STATE) >= 0 });
  }
  return ports;
}

export function described({ name, code, dims, isState }) {
  return Object.freeze({ name, type: TYPES[code], dims, isState });
}

function kindOf(value) {
  return Object.prototype.toString.call(value).slice(8, -1);
}

// Returns its bytes. The name of its array is compared, since a worklet or a frame has classes of its own.
function checkTensor(tensor, { name, code }) {
  const data = tensor?.data,
    dims = tensor?.dims;
  if (!ArrayBuffer.isView(data) || data[Symbol.toStringTag] !== ARRAYS[code].name) {
    const found = data === undefined ? kindOf(tensor) : `data of ${kindOf(data)}`;
    throw new TypeError(`'${name}' must be { data, dims } with data of ${ARRAYS[code].name}, not ${found}`);
  }
  if (!Array.isArray(dims)) throw new TypeError(`the dims of '${name}' must be an array, not ${kindOf(dims)}`);
  let count = 1;
  for (let axis = 0; axis < dims.length; axis++) {
    if (axis >= MOST_AXES || !Number.isInteger(dims[axis]) || dims[axis] < 0 || dims[axis] >= 2 ** 31) {
      throw failure("INVALID_ARGUMENT", `the dims of '${name}' must be at most 8 sizes below 2^31, not [${dims}]`);
    }
    count *= dims[axis];
  }
  if (count !== data.length) {
    throw failure("INVALID_ARGUMENT", `'${name}' has ${data.length} values, but its dims [${dims}] need ${count}`);
  }
  return data.byteLength;
}

const padded = (bytes) => bytes + (-bytes & 7);

/**
 * Writes a struct for each port at `structs`. Those that are not `wanted` are left all zero.
 * Returns the address of `spare` further bytes, which last as long as the tensors do.
 */
export function writeTensors(engine, structs, ports, wanted, tensors, spare = 0) {
  let bytes = padded(spare);
  for (let at = 0; at < ports.length; at++) {
    if (wanted(ports[at])) bytes += padded(checkTensor(tensors[ports[at].name], ports[at]));
  }
  const start = engine.stage(bytes + 8),
    words = engine.words;
  words.fill(0, structs >> 2, (structs + ports.length * TENSOR_BYTES) >> 2);
  for (let at = 0, address = start + padded(spare); at < ports.length; at++) {
    if (!wanted(ports[at])) continue;
    const { data, dims } = tensors[ports[at].name],
      code = ports[at].code,
      struct = (structs + at * TENSOR_BYTES) >> 2;
    if (data.length) engine.views[code].set(data, address / data.BYTES_PER_ELEMENT);
    words[struct + DATA] = address;
    words[struct + TYPE] = code;
    words[struct + RANK] = dims.length;
    for (let axis = 0; axis < dims.length; axis++) words[struct + SHAPE + 2 * axis] = dims[axis];
    address += padded(data.byteLength);
  }
  return start;
}

// Returns the number of values.
function readDims(words, struct, dims) {
  let count = 1;
  dims.length = words[struct + RANK];
  for (let axis = 0; axis < dims.length; axis++) count *= dims[axis] = words[struct + SHAPE + 2 * axis] >>> 0;
  return count;
}

/** Copies of those of the structs that are `wanted` and not all zero, by the names of their ports. */
export function readTensors(engine, structs, ports, wanted) {
  const found = [];
  ports.forEach((port, at) => {
    const struct = (structs + at * TENSOR_BYTES) >> 2,
      dims = [];
    if (!wanted(port) || !engine.words[struct + TYPE]) return;
    const view = engine.views[port.code],
      first = engine.words[struct + DATA] / view.BYTES_PER_ELEMENT;
    const data = view.slice(first, first + readDims(engine.words, struct, dims));
    found.push([port.name, { type: TYPES[port.code], data, dims }]);
  });
  return Object.fromEntries(found);
}

/** One output of a stream, whose every call fills the same tensor. */
export class ReusedTensor {
  #struct;
  #kind;
  #raw;
  #byLength = new Map();

  constructor(structs, ports, at) {
    this.#struct = (structs + at * TENSOR_BYTES) >> 2;
    this.#kind = ARRAYS[ports[at].code];
    this.#raw = new Int32Array(0);
    this.tensor = { type: TYPES[ports[at].code], data: new this.#kind(0), dims: [] };
  }

  read({ words }) {
    const { tensor } = this,
      count = readDims(words, this.#struct, tensor.dims);
    const length = (count * this.#kind.BYTES_PER_ELEMENT + 3) >> 2;
    // Its memory is also gone if the caller has transferred it.
    if (length >= this.#raw.length) {
      this.#raw = new Int32Array(length + 1);
      this.#byLength.clear();
    }
    if (!this.#byLength.has(count)) this.#byLength.set(count, new this.#kind(this.#raw.buffer, 0, count));
    tensor.data = this.#byLength.get(count);
    const raw = this.#raw,
      first = words[this.#struct + DATA] >> 2;
    for (let at = 0; at < length; at++) raw[at] = words[first + at];
  }
}
