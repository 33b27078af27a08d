// The totals of the step.

const sides = data.measured ? ["measured", "predicted"] : ["predicted"];

// Each part is [name, colour, amount]; the bar is full at `whole`.
function bar(title, parts, whole, text) {
  const pieces = parts.map(([name, colour, amount]) => {
    const piece = element("span");
    piece.style.width = `${(100 * amount) / whole}%`;
    piece.style.background = colour;
    piece.title = `${name}: ${text(amount)}`;
    return piece;
  });
  const track = element("div", ...pieces);
  track.className = "bar";
  return [element("p", title), track];
}

function idleTime(which, rank = data) {
  return sum(rank.stalls.map((stall) => stall[which]));
}

function slowestStep() {
  return Math.max(...ranks.map((rank) => rank.step[side]));
}

function showFigures() {
  document.title = `Spillway trace: ${data.model}`;
  fill("model", data.model);
  fill("run", `${data.machine} · ${data.ranks > 1 ? `${data.rank}, of ${data.ranks} ranks · ` : ""}` +
    `${data.sequences} × ${countText(data.sequenceLength)} tokens a step, ` +
    `${data.microBatch} at a time · ${data.measured ? "measured" : "predicted; nothing was run"}`);
  const figure = (value, caption) => element("div", element("b", value), element("small", caption));
  const memory = ({ planned, measured }, name) =>
    figure(bytesText(measured ?? planned), data.measured ? `${name}; plan ${bytesText(planned)}` : name);
  fill("figures",
    figure(timeText(data.step[side]), data.measured ? `a step; plan ${timeText(data.step.predicted)}` : "a step"),
    figure(countText((1e9 * data.sequences * data.sequenceLength) / slowestStep()), "tokens/s"),
    figure(shareText(data.step[side] - idleTime(side), data.step[side]), `${deviceName} busy`),
    memory(data.memory[DEVICE], deviceName), memory(data.memory[HOST], "host"));
}

function showMemory() {
  const names = [...data.kinds, "slack", "reserve"];
  const amounts = data.memory.map(({ peak, planned, reserve }) => [...peak, planned - reserve - sum(peak), reserve]);
  const device = data.memory[DEVICE];
  const largest = data.kinds.map((kind, i) => [kind, device.peak[i]]).sort((a, b) => b[1] - a[1]).slice(0, 2)
    .map(([kind, bytes]) => `${kind} (${shareText(bytes, device.planned)})`);
  fill("memory-question", `What fills the ${deviceName}?`);
  fill("memory-answer", "At its peak, first ", element("b", largest[0]), `, then ${largest[1]}.`);

  fill("memory-bars", ...data.memory.flatMap(({ planned, budget }, space) => bar(
    space === DEVICE ? deviceName : "host", names.map((name, i) => [name, colourOf(name), amounts[space][i]]),
    budget < 4 * planned ? budget : planned, bytesText)));

  const notes = { slack: " gaps, and room kept for copies", reserve: " for the program and its libraries" };
  const cell = (bytes) => (bytes > 0 ? bytesText(bytes) : "–");
  const worthARow = (i) => amounts.some((amount, space) => amount[i] > data.memory[space].planned / 1000);
  const both = (name, key, total) => tableRow([name, ...data.memory.map((space) => cell(space[key]))], { total });
  fill("memory-table", tableRow(["at each one's peak", deviceName, "host"], { tag: "th" }),
    ...names.flatMap((name, i) => !worthARow(i) ? [] : [tableRow(
      [swatched(colourOf(name), name, element("small", notes[name] ?? "")), ...amounts.map((of) => cell(of[i]))])]),
    both("planned", "planned", true), ...(data.measured ? [both("measured", "measured")] : []),
    both("budget", "budget"));
}

function hintFor({ cause, forRanks }) {
  if (forRanks) {
    return "It waits for other ranks, or for the link to them. A larger --micro-batch gives that more work to hide " +
      "behind, a lower --shard-param-frac gathers less, and a pipeline gains from a larger --batch.";
  }
  if (cause.endsWith("on the host")) {
    return "The CPU's update is the limit. A larger --batch, more cores or more device memory shorten the wait.";
  }
  if (cause === "gaps between launches") {
    return "Tasks end sooner than the next is issued. A larger --micro-batch or fewer other processes help.";
  }
  if (cause === "between micro-batches") {
    return "Streams drain between micro-batches, and a traced run also reads its timers there. " +
      "A predicted pipeline's bubble counts here too.";
  }
  if (!data.kinds.some((kind) => cause.endsWith(kind))) return "";
  return "Copies do not keep up. A larger --batch gives them more work to hide behind; more device memory needs fewer.";
}

function showIdle() {
  const step = data.step[side];
  const worst = data.stalls[0];
  const matters = idleTime(side) >= 0.02 * step;
  const share = shareText(idleTime(side), step);
  fill("idle-answer", ...(matters
    ? [`It waits for ${share} of the step. The largest cause: `, element("b", worst.cause), "."]
    : [element("b", "It hardly is"), `: it waits for ${share} of the step.`]));
  fill("idle-hint", matters ? hintFor(worst) : "");

  const busy = (which) => data.step[which] - idleTime(which);
  fill("idle-bars", ...sides.flatMap((which) => bar(which,
    [["working", colourOf("backward"), busy(which)],
      ...data.stalls.map((stall) => [stall.cause, colourOfCause(stall.cause), stall[which]])],
    Math.max(data.step.measured, data.step.predicted), timeText)));

  const row = (name, time, total) =>
    tableRow([name, shareText(time(side), step), ...sides.map((which) => timeText(time(which)))], { total });
  const shown = data.stalls.filter((stall) => sides.some((which) => stall[which] >= data.step[which] / 2000));
  fill("idle-table", tableRow(["", "of step", ...sides], { tag: "th" }),
    row(swatched(colourOf("backward"), "working"), busy),
    ...shown.map((stall) => row(swatched(colourOfCause(stall.cause), stall.cause), (which) => stall[which])),
    row("step", (which) => data.step[which], true));
}

function showWork() {
  const row = (name, work, total) => tableRow(
    [name, countText(work.count), ...sides.map((which) => timeText(work[which])), rateText(work, work[side])],
    { total });
  const rows = data.streams.flatMap((name, stream) => {
    const parts = data.work.filter((work) => work.stream === stream);
    const whole = Object.fromEntries(["count", "bytes", "flops", ...sides]
      .map((key) => [key, sum(parts.map((part) => part[key]))]));
    return parts.length === 0 ? [] : [row(name, whole, true), ...parts.map((part) => row(part.name, part))];
  });
  fill("work-table", tableRow(["", "count", ...sides, "rate"], { tag: "th" }), ...rows);
}

function showSummary() {
  showFigures();
  showMemory();
  showIdle();
  showWork();
}
