// Sends a microphone or a sound file through detector.js, and draws what comes back.

const RATE = 16000,
  SHOWN_FRAMES = 300;
const element = (id) => document.getElementById(id);
let playing,
  frames = [];

function say(text, failed = false) {
  element("status").textContent = text;
  element("status").classList.toggle("failed", failed);
}

function plot(id, values, top, colour, filled) {
  const { width, height } = element(id),
    pen = element(id).getContext("2d");
  const place = (value, at) => [(at * width) / SHOWN_FRAMES, (height - 3) * (1 - value / top) + 1.5];
  Object.assign(pen, {
    strokeStyle: colour,
    fillStyle: colour,
    lineWidth: 3,
    font: "24px sans-serif",
    textAlign: "right",
  });
  pen.beginPath();
  values.forEach((value, at) =>
    filled ? pen.rect(...place(value, at), width / SHOWN_FRAMES, height) : pen.lineTo(...place(value, at)),
  );
  filled ? pen.fill() : (pen.stroke(), pen.fillText(top, width - 8, 28));
}

function draw() {
  const of = (key) => frames.map((frame) => frame[key]),
    last = frames.at(-1);
  for (const id of ["chances", "times"]) element(id).getContext("2d").reset();
  plot("chances", of("level"), 1, "#ccc", true);
  plot("chances", of("chance"), 1, "#0b62c4");
  plot("times", of("microseconds"), 50 * Math.ceil(Math.max(1, ...of("microseconds")) / 40), "#b35900");
  element("chance").value = last.chance.toFixed(2);
  element("time").value = last.microseconds.toFixed(0);
}

function stop(text, failed) {
  playing?.close();
  playing = undefined;
  say(text, failed);
}

/** `open` makes the source's node in a context. */
async function listen(open) {
  stop("Loading…");
  const context = (playing = new AudioContext({ sampleRate: RATE }));
  frames = [];
  try {
    await context.audioWorklet.addModule("detector.js");
    const processorOptions = { model: await element("model").files[0].arrayBuffer() };
    const node = new AudioWorkletNode(context, "detector", {
      processorOptions,
      numberOfOutputs: 0,
      channelCount: 1,
      channelCountMode: "explicit",
    });
    await new Promise((resolve) => {
      node.port.onmessage = ({ data }) => {
        if (context !== playing) return;
        if (data.error) return stop(data.error, true);
        if (data.ready) return resolve(say(`Listening, on the kernels “${data.ready}”.`));
        frames = [...frames.slice(1 - SHOWN_FRAMES), data];
        requestAnimationFrame(() => frames.length && draw());
      };
    });
    (await open(context)).connect(node);
  } catch (error) {
    if (context === playing) stop(error.message, true);
  }
}

async function fromFile(context) {
  const buffer = await context.decodeAudioData(await element("sound").files[0].arrayBuffer());
  const source = new AudioBufferSourceNode(context, { buffer });
  source.onended = () => context === playing && stop("The sound has ended.");
  source.connect(context.destination);
  source.start();
  return source;
}

async function fromMicrophone(context) {
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
  const release = () => context.state === "closed" && stream.getTracks().forEach((track) => track.stop());
  context.onstatechange = release;
  release();
  return context.createMediaStreamSource(stream);
}

element("model").onchange = () => (element("sources").disabled = !element("model").files.length);
element("sound").onchange = () => element("sound").files.length && listen(fromFile);
element("microphone").onclick = () => listen(fromMicrophone);
element("stop").onclick = () => stop("Stopped.");
