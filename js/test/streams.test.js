import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { test } from "node:test";
import { Worker } from "node:worker_threads";
import { load } from "leanlstm";
import { assertSame, modelPath, recorded, sr } from "./cases.js";

const { frames, chances, stateAfterOne } = recorded("detector");
const model = await load(modelPath("detector"));
const next = (stream, at) => stream.run({ input: frames[at], sr }).output.data[0];
const wanted = (at) => chances.data[at];

test("a model describes itself", () => {
  assert.deepEqual(model.inputs, [
    { name: "input", type: "float32", dims: [null, null], isState: false },
    { name: "state", type: "float32", dims: [2, null, 12], isState: true },
    { name: "sr", type: "int64", dims: [], isState: false },
  ]);
  assert.deepEqual(
    model.outputs.map((port) => port.isState),
    [false, true],
  );
});

test("a stream carries its state, and is copied, reset and freed", () => {
  const stream = model.stream();
  assert.deepEqual(Object.keys(stream.run({ input: frames[0], sr })), ["output"]);
  const copy = stream.copy();
  assert.deepEqual([next(stream, 1), next(stream, 2), next(copy, 1)], [1, 2, 1].map(wanted));
  stream.reset();
  assert.equal(next(stream, 0), wanted(0));
  stream.free();
  stream.free();
  assert.throws(() => next(stream, 1), /has been freed/);
  assert.equal(next(copy, 2), wanted(2));
});

test("the outputs of a run are the caller's to keep", () => {
  const first = model.run({ input: frames[0], sr, state: { data: new Float32Array(24), dims: [2, 1, 12] } });
  const second = model.run({ input: frames[1], sr, state: first.stateN });
  assert.deepEqual([first.output.data[0], second.output.data[0]], [0, 1].map(wanted));
});

test("a state comes from Python, and goes to a worker but not to another model", async () => {
  const stream = model.stream(stateAfterOne);
  for (const name in stateAfterOne) assertSame(stream.state[name], stateAfterOne[name], name);
  assert.equal(next(stream, 1), wanted(1));
  const work = `const { parentPort, workerData: { entry, path, state, feeds } } = require("node:worker_threads");
    import(entry).then(({ load }) => load(path)).then((model) => parentPort.postMessage(model.stream(state).run(feeds)));`;
  const workerData = {
    entry: import.meta.resolve("leanlstm"),
    path: modelPath("detector"),
    state: stream.state,
    feeds: { input: frames[2], sr },
  };
  const [{ output }] = await once(new Worker(work, { eval: true, workerData }), "message");
  assert.equal(output.data[0], wanted(2));
  stream.reset();
  assert.equal(next(stream, 1), wanted(1));
  const other = await load(modelPath("amplifier"));
  assert.throws(() => other.stream(stateAfterOne), /state is of another model/);
  assert.throws(() => other.stream({ h: stateAfterOne.state }), {
    code: "INVALID_ARGUMENT",
    message: /'h' must have shape/,
  });
  assert.throws(() => model.stream({ input: frames[0] }), /'input' is no state/);
});

test("a step gives each stream what it would get alone, and a failure changes none", async () => {
  const streams = [0, 1, 2].map(() => model.stream());
  next(streams[1], 0);
  const input = { data: Float32Array.of(...frames[1].data, ...frames[0].data), dims: [2, 1, 576] };
  assert.throws(() => model.step([streams[1], streams[1]], { input, sr }), /listed twice/);
  assert.throws(() => model.step(streams, { input, sr }), /a row for each of the 3 streams/);
  const foreign = (await load(modelPath("detector"))).stream();
  for (const wrong of [foreign, null])
    assert.throws(() => model.step([streams[1], wrong], { input, sr }), /no stream of this model/);
  const { output, ...others } = model.step([streams[1], streams[0]], { input, sr });
  assert.deepEqual([[...output.data], output.dims, others], [[1, 0].map(wanted), [2, 1, 1], {}]);
  assert.deepEqual([next(streams[0], 1), next(streams[1], 2), next(streams[2], 0)], [1, 2, 0].map(wanted));
});

test("blocks of any length give the same numbers, though the memory grows or an output is given away", async () => {
  const amplifier = await load(modelPath("amplifier")),
    data = Float32Array.from({ length: 400_000 }, (_, at) => Math.sin(at / 9));
  const whole = amplifier.stream().run({ input: { data, dims: [data.length] } }).output.data,
    stream = amplifier.stream();
  let done = 0;
  for (const length of [1, 1, 128, 0, 5, 300_000, 128, 128]) {
    const { output } = stream.run({ input: { data: data.subarray(done, done + length), dims: [length] } });
    assertSame(
      output,
      { type: "float32", dims: [length], data: whole.subarray(done, (done += length)) },
      `a block of ${length}`,
    );
    if (length === 128) structuredClone(output, { transfer: [output.data.buffer] });
  }
});

test("a stream makes no garbage", () => {
  const script = `import { load } from "leanlstm"; import { GCProfiler } from "node:v8";
    const streams = await Promise.all(process.argv.slice(1).map(async (path) => (await load(path)).stream()));
    const sr = { data: BigInt64Array.of(16000n), dims: [] }, frame = { input: { data: new Float32Array(32), dims: [1, 32] }, sr };
    const blocks = [3, 8].map((length) => ({ input: { data: new Float32Array(length), dims: [length] } }));
    const run = (count) => { for (let at = 0; at < count; at++) streams[0].run(frame), streams[1].run(blocks[at & 1]); };
    run(20_000), gc();
    const profiler = new GCProfiler();
    profiler.start(), run(200_000), console.log(profiler.stop().statistics.length);`;
  const flags = ["--expose-gc", "--max-semi-space-size=1", "--input-type=module", "--eval", script];
  assert.equal(
    +execFileSync(process.execPath, [...flags, modelPath("detector"), modelPath("amplifier")], {
      cwd: import.meta.dirname,
    }),
    0,
  );
});
