// Runs a voice detector on the audio thread, and posts each frame's chance of speech.

import { load } from "../../js/src/index.js";

const CONTEXT = 64,
  FRAME = 512,
  TIMED_EVERY = 8;

class Detector extends AudioWorkletProcessor {
  window = new Float32Array(CONTEXT + FRAME);
  feeds = {
    input: { data: this.window, dims: [1, CONTEXT + FRAME] },
    sr: { data: BigInt64Array.of(BigInt(sampleRate)), dims: [] },
  };
  filled = CONTEXT;
  frames = 0;

  constructor({ processorOptions }) {
    super();
    this.start(processorOptions.model).catch((error) => this.port.postMessage({ error: error.message }));
  }

  async start(bytes) {
    const model = await load(bytes);
    this.spare = model.stream();
    this.spare.run(this.feeds); // a first call is slow, and shows whether the model fits
    this.stream = model.stream();
    this.port.postMessage({ ready: model.instructionSet });
  }

  // A worklet's only clock counts milliseconds, so a spare stream repeats the frame from one tick to a later one.
  microseconds() {
    let start = Date.now(),
      calls = 0;
    for (const before = start; start === before;) start = Date.now();
    do (this.spare.run(this.feeds), calls++);
    while (Date.now() === start);
    return (1000 * (Date.now() - start)) / calls;
  }

  process([[samples]]) {
    for (let at = 0; this.stream && at < samples?.length; at++) {
      this.window[this.filled++] = samples[at];
      if (this.filled === this.window.length) this.finishFrame();
    }
    return true;
  }

  finishFrame() {
    const [chance] = Object.values(this.stream.run(this.feeds))[0].data;
    if (this.frames++ % TIMED_EVERY === 0) this.time = this.microseconds();
    const level = this.window.reduce((peak, sample) => Math.max(peak, Math.abs(sample)), 0);
    this.port.postMessage({ chance, level, microseconds: this.time });
    this.window.copyWithin(0, FRAME);
    this.filled = CONTEXT;
  }
}

registerProcessor("detector", Detector);
