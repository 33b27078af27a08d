// The data, and how numbers and names are shown. Times are in nanoseconds. trace_page.cpp describes the data.

const ranks = JSON.parse(document.getElementById("data").textContent);
let data = ranks[0]; // The one that is shown.
const side = data.measured ? "measured" : "predicted";
const deviceName = data.hasGpu ? "GPU" : "device";
const [DEVICE, HOST] = [0, 1];
const COMPUTE = 0;

const COLOURS = new Map([
  ["weights", "#3b78d8"], ["gradients", "#f0a030"], ["optimizer state", "#9063cd"], ["activations", "#35a67c"],
  ["workspace", "#a8d8b9"], ["inputs", "#a9825a"], ["results", "#d2b48c"],
  ["slack", "#d5dae0"], ["reserve", "#aab3bd"],
  ["forward", "#8494a7"], ["backward", "#4a596b"], ["backward and forward in turn", "#4a596b"],
  ["update", "#dd4f4f"], ["communication", "#e377b5"],
  ["gaps between launches", "#d9c84a"], ["between micro-batches", "#aab3bd"],
]);

function colourOf(name) {
  return COLOURS.get(name) ?? COLOURS.get("communication");
}

// A stall has the colour of what it waits for.
function colourOfCause(cause) {
  return colourOf(cause.endsWith("on the host") ? "update" : data.kinds.find((kind) => cause.endsWith(kind)) ?? cause);
}

function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}

function threeDigits(number) {
  return number.toFixed(number >= 100 ? 0 : number >= 10 ? 1 : 2);
}

function bytesText(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return power === 0 ? `${bytes} B` : `${threeDigits(bytes / 1024 ** power)} ${"KMGT"[power - 1]}iB`;
}

function timeText(time) {
  if (time === 0) return "–";
  const [scale, unit] = time >= 1e9 ? [1e9, "s"] : time >= 1e6 ? [1e6, "ms"] : [1e3, "µs"];
  return `${threeDigits(time / scale)} ${unit}`;
}

function shareText(part, whole) {
  const share = (100 * part) / whole;
  return `${share.toFixed(share < 10 ? 1 : 0)}%`;
}

function rateText({ flops = 0, bytes }, time) {
  if (time <= 0 || (flops === 0 && bytes === 0)) return "";
  if (flops === 0) return `${threeDigits(bytes / time)} GB/s`;
  return flops / time >= 1e3 ? `${threeDigits(flops / time / 1e3)} TFLOP/s` : `${threeDigits(flops / time)} GFLOP/s`;
}

function countText(number) {
  return Math.round(number).toLocaleString("en-US");
}

// Strings become text nodes, never markup: names come from users' files.
function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function fill(id, ...children) {
  document.getElementById(id).replaceChildren(...children);
}

function swatched(colour, ...children) {
  const swatch = element("i");
  swatch.className = "swatch";
  swatch.style.background = colour;
  return element("span", swatch, ...children);
}

function tableRow(cells, { tag = "td", total = false } = {}) {
  const row = element("tr", ...cells.map((cell) => element(tag, cell)));
  row.classList.toggle("total", total);
  return row;
}
