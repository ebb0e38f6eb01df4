import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { load } from "leanlstm";
import { modelPath, recorded, sr } from "./cases.js";

const { frames, chances } = recorded("detector"),
  bytes = readFileSync(modelPath("detector"));
const first = (model) => model.stream().run({ input: frames[0], sr }).output.data[0];

test("a model loads from bytes of any kind, a path or a URL", async () => {
  const server = createServer((request, response) => response.writeHead(request.url === "/m" ? 200 : 404).end(bytes));
  await once(server.listen(0, "127.0.0.1"), "listening");
  const origin = `http://127.0.0.1:${server.address().port}`,
    file = pathToFileURL(modelPath("detector"));
  const within = Buffer.concat([Buffer.alloc(3), bytes]).subarray(3);
  try {
    for (const source of [within, new Uint8Array(bytes).buffer, new Blob([bytes]), file, file.href, `${origin}/m`]) {
      assert.equal(first(await load(source)), chances.data[0]);
    }
    await assert.rejects(load(`${origin}/other`), { code: "CANNOT_READ", message: /other: the server answered 404/ });
  } finally {
    server.close();
  }
  await assert.rejects(load(modelPath("nowhere")), { code: "CANNOT_READ", message: /nowhere.*no such file/ });
  await assert.rejects(load(7), TypeError);
});

test("a damaged file is an error, or gives the same numbers", async () => {
  await assert.rejects(load(new Uint8Array()), { code: "INVALID_FILE", message: /it is empty/ });
  await assert.rejects(load(Buffer.from("<!doctype html>")), /not a safetensors file/);
  await assert.rejects(load(modelPath("engine")), /save a leanlstm.Model of that/);
  for (let at = 0; at < bytes.length; at += 37) {
    const changed = Buffer.from(bytes);
    changed[at] ^= 1 << (at % 8);
    await assert.rejects(load(bytes.subarray(0, at)), { code: "INVALID_FILE" });
    await load(changed).then(
      (model) => assert.equal(first(model), chances.data[0]),
      (error) => assert.equal(error.code, "INVALID_FILE"),
    );
  }
});

test("a wrong call names its cause, and changes no state", async () => {
  const stream = (await load(bytes)).stream(),
    input = frames[1],
    { data } = input;
  stream.run({ input: frames[0], sr });
  for (const [feeds, message] of [
    [undefined, /a tensor for each of 'input', 'sr'/],
    [{ input }, /lacks the input 'sr'/],
    [{ input, sr, rate: sr }, /no input 'rate'/],
    [{ input, sr, state: input }, /carries 'state' itself/],
    [{ input: data, sr }, /must be \{ data, dims \}.*not Float32Array/],
    [{ input, sr: 16000 }, /BigInt64Array, not Number/],
    [{ input: { data: [...data], dims: [1, 576] }, sr }, /not data of Array/],
    [{ input: { data }, sr }, /dims of 'input' must be an array/],
    [{ input: { data, dims: [1, 512] }, sr }, /has 576 values, but its dims \[1,512\] need 512/],
    [{ input: { data, dims: [-1, -576] }, sr }, /at most 8 sizes/],
    [{ input: { data, dims: [0.5, 1152] }, sr }, /at most 8 sizes/],
    [{ input: { data, dims: [576] }, sr }, /must have shape \(-1, -1\)/],
    [{ input: { data: data.subarray(0, 7), dims: [1, 7] }, sr }, /cannot become/],
  ]) {
    assert.throws(() => stream.run(feeds), message);
  }
  assert.equal(stream.run({ input, sr }).output.data[0], chances.data[1]);
});

test("a call that lacks memory is an error, and the model works afterwards", async () => {
  const model = await load(modelPath("greedy")),
    stream = model.stream();
  const feeds = (size) => ({ größe: { data: BigInt64Array.of(BigInt(size)), dims: [1] } });
  for (const runner of [model, stream]) {
    for (const size of [2 ** 29, 2 ** 30, 2 ** 30 + 1, 2 ** 31]) {
      assert.throws(() => runner.run(feeds(size)), { code: "OUT_OF_MEMORY" });
      assert.equal(runner.run(feeds(6_000_000)).y.data[0], 6_000_000);
    }
    assert.throws(() => runner.run(feeds(2 ** 32 + 5)), { code: "INVALID_ARGUMENT" });
  }
});
