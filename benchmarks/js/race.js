// Races one model against onnxruntime-web, in Node or in a page. `read` gives the bytes that javascript.py wrote.

import { load } from "../../js/src/index.js";

const ARRAYS = { float32: Float32Array, int32: Int32Array, int64: BigInt64Array };
const TIMED_CLIPS = 4,
  ROUNDS = 11,
  LEAST_MS = 40;

const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1];

async function lap(run, clips) {
  const start = performance.now();
  let calls = 0;
  do for (const clip of clips) (await run(clip), (calls += clip.length));
  while (performance.now() - start < LEAST_MS);
  return (performance.now() - start) / 1000 / calls;
}

/** The relative L2 error of the worst output, against those of the same name in `expected`. */
async function error(run, clips, expected) {
  const found = Object.fromEntries(Object.keys(expected).map((name) => [name, []]));
  for (const clip of clips)
    await run(clip, (outputs) => Object.keys(found).forEach((name) => found[name].push(outputs[name].data.slice())));
  const errors = Object.entries(expected).map(([name, { data }]) => {
    let at = 0,
      apart = 0,
      size = 0;
    for (const piece of found[name]) for (const y of piece) ((apart += (y - data[at]) ** 2), (size += data[at++] ** 2));
    return at === data.length ? Math.sqrt(apart / size) : Infinity;
  });
  return Math.max(...errors);
}

async function ours(bytes, state) {
  const model = await load(bytes),
    carried = Object.values(state),
    prepared = new Map();
  const prepare = ([first, ...rest]) => {
    const entries = Object.entries(first),
      some = (is) => Object.fromEntries(entries.filter(([name]) => carried.includes(name) === is));
    return { stream: model.stream(some(true)), calls: [some(false), ...rest] };
  };
  const run = (clip, see) => {
    if (!carried.length) return clip.forEach((feeds) => (see ?? Boolean)(model.run(feeds)));
    if (!prepared.has(clip)) prepared.set(clip, prepare(clip));
    const { stream, calls } = prepared.get(clip);
    stream.reset();
    for (const feeds of calls) (see ?? Boolean)(stream.run(feeds));
  };
  return Object.assign(run, { instructionSet: model.instructionSet });
}

async function theirs(ort, bytes, state) {
  ort.env.wasm.numThreads = 1;
  const session = await ort.InferenceSession.create(bytes, { logSeverityLevel: 4 }),
    pairs = Object.entries(state);
  return async (clip) => {
    const carried = {};
    for (const feeds of clip) {
      const outputs = await session.run({ ...feeds, ...carried });
      for (const [output, input] of pairs) carried[input] = outputs[output];
    }
  };
}

export async function race(ort, read) {
  const values = await read("values");
  const revive = (_, each) => {
    if (!ARRAYS[each?.type]) return each;
    const bytes = new Uint8Array(values.subarray(each.first, each.end));
    return new ort.Tensor(each.type, new ARRAYS[each.type](bytes.buffer), each.dims);
  };
  const { clips, state, original, native } = JSON.parse(new TextDecoder().decode(await read("case.json")), revive);
  const runs = {
    peer: await theirs(ort, await read("original.onnx"), state),
    float32: await ours(await read("float32.safetensors"), state),
    optimised: await ours(await read("optimised.safetensors"), state),
  };
  const timed = clips.slice(0, TIMED_CLIPS),
    laps = { peer: [], float32: [], optimised: [] };
  for (let round = -3; round < ROUNDS; round++) {
    for (const name in runs) {
      const seconds = await lap(runs[name], timed);
      if (round >= 0) laps[name].push(seconds);
    }
  }
  const over = (name) => median(laps[name].map((each, round) => each / laps.optimised[round]));
  return {
    instructionSet: runs.optimised.instructionSet,
    seconds: Object.fromEntries(Object.entries(laps).map(([name, each]) => [name, median(each)])),
    overPeer: over("peer"),
    overFloat32: over("float32"),
    error: await error(runs.optimised, clips, original),
    fromNative: await error(runs.optimised, clips, native),
  };
}
