export type TensorData = Float32Array | Int32Array | BigInt64Array | Uint8Array;

/** An array in row-major order, as onnxruntime-web has it. A bool takes a byte. */
export interface Tensor {
  readonly data: TensorData;
  readonly dims: readonly number[];
}

export type Feeds = Readonly<Record<string, Tensor>>;
export type Outputs = Readonly<Record<string, Tensor & { readonly type: string }>>;

/** An input or an output of a model. */
export interface Port {
  readonly name: string;
  readonly type: "float32" | "int32" | "int64" | "bool";
  /** A size of null is open. The whole is null if even the number of axes is. */
  readonly dims: readonly (number | null)[] | null;
  /** Whether a stream carries it from call to call. */
  readonly isState: boolean;
}

/** What a call throws, unless an argument is of the wrong kind, which is a TypeError. */
export interface Failure extends Error {
  readonly code: "INVALID_ARGUMENT" | "CANNOT_READ" | "INVALID_FILE" | "OUT_OF_MEMORY" | "INTERNAL_ERROR";
}

export interface Model {
  readonly inputs: readonly Port[];
  readonly outputs: readonly Port[];
  /** The name of the kernels that this host runs, such as "simd128". */
  readonly instructionSet: string;
  /** One call, with the state passed in like any other input. The outputs are yours to keep. */
  run(feeds: Feeds): Outputs;
  /** A new stream. Its state starts as given, or as zeros with 1 for each open size. */
  stream(state?: Feeds): Stream;
  /**
   * One call of each of these streams. The outputs have a new first axis with a row for each stream, and are yours to
   * keep. So has each input, unless it goes to all. A failure leaves every state as it was.
   */
  step(streams: Iterable<Stream>, feeds: Feeds): Outputs;
}

export interface Stream {
  /**
   * Takes the inputs and gives the outputs that are not state. The next call overwrites those, so copy what you keep.
   * A failure leaves the state as it was.
   */
  run(feeds: Feeds): Outputs;
  /** A copy, with the model's checksum as `model_digest`. `model.stream(state)` goes on from it, anywhere. */
  readonly state: Outputs;
  /** Back to the state that it began with. */
  reset(): void;
  /** A stream that goes on from here by itself. */
  copy(): Stream;
  /** Gives its memory back now, and not when it is collected. */
  free(): void;
}

/** Loads a Model that `leanlstm.save` wrote, from its bytes or its URL. In Node, a path will do. */
export function load(source: ArrayBufferLike | ArrayBufferView | Blob | URL | string): Promise<Model>;
