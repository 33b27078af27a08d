// Draws the lanes on one time axis, and handles pointing and zooming.

// Draws on a canvas, in CSS pixels, the times from `from` to `to`.
class Pen {
  constructor(canvas, height, from, to) {
    Object.assign(this, { from, to, width: canvas.clientWidth, context: canvas.getContext("2d") });
    const scale = Math.ceil(window.devicePixelRatio); // Whole, so that columns meet without seams.
    canvas.width = this.width * scale;
    canvas.height = height * scale;
    this.context.scale(scale, scale);
    this.context.font = `11px ${getComputedStyle(canvas).fontFamily}`;
    this.context.textBaseline = "middle";
  }

  x(time) {
    return (this.width * (time - this.from)) / (this.to - this.from);
  }

  box(colour, x, y, width, height) {
    this.context.fillStyle = colour;
    this.context.fillRect(x, y, width, height);
  }

  text(colour, text, x, y, room) {
    if (this.context.measureText(text).width > room) return;
    this.context.fillStyle = colour;
    this.context.fillText(text, x, y);
  }

  line(heights) {
    this.context.beginPath();
    heights.forEach((y, x) => this.context.lineTo(x + 0.5, y));
    this.context.strokeStyle = "#1f2328b0";
    this.context.stroke();
  }

  faintly(alpha, draw) {
    this.context.globalAlpha = alpha;
    draw();
    this.context.globalAlpha = 1;
  }

  // Bars that touch are drawn as one, or their edges would show as idle time. Wide ones are then parted and named.
  bars(items, colour, y, height, caption) {
    const visible = items.filter((item) => item.end > this.from && item.start < this.to).map((item) =>
      ({ item, colour: colour(item), left: Math.max(0, this.x(item.start)), right: Math.min(this.width, this.x(item.end)) }));
    const runs = [];
    for (const next of visible) {
      const run = runs.at(-1);
      if (run?.colour === next.colour && next.left - run.right < 0.02) run.right = next.right;
      else runs.push({ ...next });
    }
    for (const run of runs) this.box(run.colour, run.left, y, run.right - run.left, height);
    for (const { item, left, right } of visible.filter((each) => each.right - each.left > 14)) {
      this.box("#ffffff90", right - 1, y, 1, height);
      const words = caption?.(item) ?? "";
      const fits = this.context.measureText(words).width < right - left - 8;
      this.text("white", fits ? words : words.split(":")[0], left + 4, y + height / 2, right - left - 8);
    }
  }
}

// The one whose stalls, over all its micro-batches, cost the step most.
function idlestSection() {
  const idle = data.sections.map((section) => section.count * sum(section[side].stalls.map(([start, end]) => end - start)));
  return idle.indexOf(Math.max(...idle));
}

class TimelineView {
  constructor() {
    this.box = document.getElementById("lanes");
    this.selection = document.getElementById("selection");
    this.tip = document.getElementById("tip");
    this.whole = document.getElementById("whole");
    this.whole.addEventListener("click", () => this.zoom(0, this.length));
    this.box.addEventListener("dblclick", () => this.zoom(0, this.length));
    window.addEventListener("pointerup", (event) => this.endDrag(event));
    window.addEventListener("pointercancel", () => this.endDrag());
    new ResizeObserver(() => this.zoom(this.from, this.to)).observe(this.box);
  }

  open() {
    this.tabs = data.sections.map(({ title }, index) => {
      const tab = element("button", title);
      tab.addEventListener("click", () => this.show(index));
      return tab;
    });
    fill("sections", ...(this.tabs.length > 1 ? this.tabs : []));
    this.show(idlestSection());
  }

  show(index) {
    const section = unpackSection(data.sections[index]);
    this.tabs.forEach((tab, i) => tab.setAttribute("aria-pressed", i === index));
    this.length = Math.max(section.shown.length, section.predicted.length);
    this.lanes = lanesOf(section).map((lane) => ({ ...lane, canvas: this.makeCanvas(lane) }));
    fill("lanes", this.selection,
      ...this.lanes.flatMap(({ title, note, canvas }) => [element("div", title, element("small", note ?? "")), canvas]));
    const roles = new Set([...section.shown.work.map((work) => work.role), ...data.kinds]);
    fill("legend", ...[...COLOURS].filter(([name]) => roles.has(name)).map(([name, colour]) => swatched(colour, name)),
      data.measured ? "Lines and thin strips are the prediction." : "");
    this.listStalls(section.shown.stalls);
    this.zoom(0, this.length);
  }

  makeCanvas(lane) {
    const canvas = element("canvas");
    canvas.style.height = `${lane.height}px`;
    if (!lane.plain) canvas.style.background = "#f6f8fa";
    canvas.setAttribute("aria-label", lane.title || "time");
    canvas.addEventListener("pointerdown", (event) => (this.dragStart = event.button === 0 ? event.clientX : undefined));
    canvas.addEventListener("pointermove", (event) => this.point(lane, event));
    canvas.addEventListener("pointerleave", () => (this.tip.hidden = true));
    return canvas;
  }

  listStalls(stalls) {
    const length = (stall) => stall.end - stall.start;
    const rows = [...stalls].sort((a, b) => length(b) - length(a)).slice(0, 8).map((stall) => {
      const story = stallStory(stall).map((line) => element("small", line));
      const row = tableRow([swatched(colourOfCause(stall.cause), stall.cause, ...story),
        stall.start > 0 ? timeText(stall.start) : "the start", timeText(length(stall))]);
      const visit = () => {
        this.zoom(stall.start - 4 * length(stall), stall.end + 2 * length(stall));
        this.box.scrollIntoView({ block: "nearest" });
      };
      row.tabIndex = 0;
      row.addEventListener("click", visit);
      row.addEventListener("keydown", (event) => event.key === "Enter" && visit());
      return row;
    });
    fill("stall-table", tableRow(["", "at", "for"], { tag: "th" }), ...rows);
  }

  zoom(from, to) {
    this.from = Math.max(0, from);
    this.to = Math.max(this.from + 1000, Math.min(this.length, to));
    this.whole.disabled = this.from === 0 && this.to >= this.length;
    for (const lane of this.lanes) {
      if (lane.canvas.clientWidth > 0) lane.draw(new Pen(lane.canvas, lane.height, this.from, this.to));
    }
  }

  timeAt(clientX) {
    const { left, width } = this.lanes[0].canvas.getBoundingClientRect();
    return this.from + ((this.to - this.from) * (clientX - left)) / width;
  }

  point(lane, event) {
    const { clientX, clientY } = event;
    const dragging = this.dragStart !== undefined;
    this.selection.hidden = !dragging;
    if (dragging) {
      this.selection.style.left = `${Math.min(clientX, this.dragStart) - this.box.getBoundingClientRect().left}px`;
      this.selection.style.width = `${Math.abs(clientX - this.dragStart)}px`;
    }
    const time = this.timeAt(clientX);
    const y = clientY - event.target.getBoundingClientRect().top;
    const lines = dragging ? [] : lane.describe(time, y, this.timeAt(clientX + 3) - time);
    fill("tip", ...lines.map((line) => element("div", line)));
    this.tip.hidden = lines.length === 0;
    this.tip.style.left = "0";
    const beside = (at, size, room) => `${at + 14 + size < room ? at + 14 : Math.max(0, at - 14 - size)}px`;
    this.tip.style.top = beside(clientY, this.tip.offsetHeight, window.innerHeight);
    this.tip.style.left = beside(clientX, this.tip.offsetWidth, document.documentElement.clientWidth);
  }

  endDrag(event) {
    const ends = [this.dragStart, event?.clientX];
    this.dragStart = undefined;
    this.selection.hidden = true;
    if (Math.abs(ends[0] - ends[1]) > 4) this.zoom(this.timeAt(Math.min(...ends)), this.timeAt(Math.max(...ends)));
  }
}
