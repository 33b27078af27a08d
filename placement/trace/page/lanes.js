// The rows of the timeline. Each has a title, a height, draw(pen), and describe(time, y, slop) for the lines of a tip.

function unpackSection(section) {
  const text = (index) => data.texts[index];
  const instructions = section.instructions.map(([stream, label, role, bytes, chunk]) =>
    ({ stream, label: text(label), role: text(role), bytes, chunk }));
  const unpack = (times) => times && {
    length: times.length,
    work: times.spans.map(([start, end], index) => ({ start, end, index, ...instructions[index] })),
    stalls: times.stalls.map(([start, end, cause, waiting, awaited, heldBy]) => ({
      start, end, cause: text(cause),
      waiting: instructions[waiting], awaited: instructions[awaited], heldBy: instructions[heldBy],
    })),
    stays: times.stays.map(([start, end, space, kind, name, bytes, chunk]) =>
      ({ start, end, space, kind, name: text(name), bytes, chunk })),
  };
  const [measured, predicted] = [unpack(section.measured), unpack(section.predicted)];
  return { measured, predicted, shown: measured ?? predicted };
}

// The item under the pointer, or else the nearest within `slop`.
function nearest(items, time, slop) {
  const distance = (item) => Math.max(item.start - time, time - item.end);
  const best = items.reduce((one, other) => (one && distance(one) <= distance(other) ? one : other), null);
  return best && distance(best) <= slop ? best : null;
}

function memorySamples(times, space) {
  const changes = times.stays.filter((stay) => stay.space === space)
    .flatMap(({ start, end, kind, bytes }) => [[start, kind, bytes], [end, kind, -bytes]]).sort((a, b) => a[0] - b[0]);
  const samples = [{ start: 0, bytes: data.kinds.map(() => 0) }];
  for (const [start, kind, bytes] of changes) {
    if (start > samples.at(-1).start) samples.push({ start, bytes: [...samples.at(-1).bytes] });
    samples.at(-1).bytes[kind] += bytes;
  }
  return samples.map((sample, i) => ({ ...sample, end: samples[i + 1]?.start ?? sample.start, total: sum(sample.bytes) }));
}

// For each column of pixels its fullest sample, so that no peak is too brief to see.
function fullestByColumn(samples, pen) {
  const columns = [];
  for (const sample of samples) {
    const last = Math.min(pen.width, Math.ceil(pen.x(sample.end)));
    for (let x = Math.max(0, Math.floor(pen.x(sample.start))); x < last; ++x) {
      if (!(columns[x]?.total > sample.total)) columns[x] = sample;
    }
  }
  return columns;
}

function memoryLane(section, space, height) {
  const samples = memorySamples(section.shown, space);
  const predicted = section.measured ? memorySamples(section.predicted, space) : [];
  const room = data.memory[space].planned - data.memory[space].reserve;
  const stacking = ["optimizer state", "weights"].map((name) => data.kinds.indexOf(name));
  stacking.push(...[...data.kinds.keys()].filter((kind) => !stacking.includes(kind)));
  return {
    title: `${space === DEVICE ? deviceName : "host"} memory`,
    note: `of ${bytesText(room)}`,
    height,
    draw(pen) {
      const tall = (bytes) => (height * bytes) / room;
      fullestByColumn(samples, pen).forEach((sample, x) => {
        let below = sample.total;
        for (const kind of [...stacking].reverse()) {
          if (sample.bytes[kind] > 0) pen.box(colourOf(data.kinds[kind]), x, height - tall(below), 1, tall(below));
          below -= sample.bytes[kind];
        }
      });
      pen.line(fullestByColumn(predicted, pen).map((sample) => height - tall(sample.total)));
    },
    describe(time) {
      const sample = nearest(samples, time, 0);
      if (!sample) return [];
      const held = section.shown.stays.filter((stay) => stay.space === space && stay.start <= time && time < stay.end);
      const kinds = [...stacking].reverse().filter((kind) => sample.bytes[kind] > 0);
      return [`${bytesText(sample.total)} in use`,
        ...kinds.map((kind) => swatched(colourOf(data.kinds[kind]), `${data.kinds[kind]}: ${bytesText(sample.bytes[kind])}`)),
        "The largest:",
        ...held.sort((a, b) => b.bytes - a.bytes).slice(0, 3)
          .map((stay) => swatched(colourOf(data.kinds[stay.kind]), `${stay.name}: ${bytesText(stay.bytes)}`))];
    },
  };
}

// Bars with, if they were measured, the prediction as a thin strip below.
function barLane(section, { title, note, items, colour, caption, describe }) {
  const [tall, thin] = section.measured ? [22, 7] : [30, 0];
  const [shown, predicted] = [items(section.shown), section.measured ? items(section.predicted) : []];
  return {
    title,
    note,
    height: section.measured ? tall + 1 + thin : tall,
    draw(pen) {
      pen.bars(shown, colour, 0, tall, caption);
      pen.faintly(0.55, () => pen.bars(predicted, colour, tall + 1, thin));
    },
    describe(time, y, slop) {
      const below = section.measured && y > tall;
      const item = nearest(below ? predicted : shown, time, slop);
      return item ? describe(item, below ? "predicted" : side) : [];
    },
  };
}

function streamLane(section, stream) {
  const length = ({ start, end }) => end - start;
  const items = (times) => times.work.filter((work) => work.stream === stream);
  return barLane(section, {
    title: data.streams[stream],
    note: `${shareText(sum(items(section.shown).map(length)), section.shown.length)} busy`,
    items,
    colour: (work) => colourOf(work.role),
    caption: (work) => work.label,
    describe: (work, which) => [work.label,
      ...sides.map((each) => `${timeText(length(section[each].work[work.index]))} ${each}`),
      work.bytes > 0 ? `${bytesText(work.bytes)} at ${rateText(work, length(work))} ${which}` : work.role],
  });
}

function stallStory({ waiting, awaited, heldBy }) {
  const who = waiting?.label ?? "The end of the micro-batch";
  if (!awaited) return [`${who} had not been issued yet`];
  return [`${who} waits for`, `→ ${awaited.label}`, ...(heldBy ? [`→ behind ${heldBy.label}`] : [])];
}

function stallLane(section) {
  return barLane(section, {
    title: "stalls",
    items: (times) => times.stalls,
    colour: (stall) => colourOfCause(stall.cause),
    caption: (stall) => stall.cause,
    describe: (stall, which) => [`${timeText(stall.end - stall.start)} ${which}: ${stall.cause}`, ...stallStory(stall)],
  });
}

function chunkLane(section) {
  const rows = data.chunks.length;
  const height = Math.max(60, Math.min(170, 12 * rows));
  const tall = height / rows;
  const moves = section.shown.work.filter((work) => work.chunk >= 0);
  const stays = section.shown.stays.filter((stay) => stay.space === DEVICE && data.kinds[stay.kind] === "weights");
  return {
    title: "chunks",
    note: `${rows}, first layers on top. Solid: a copy. Pale: weights on the ${deviceName}.`,
    height,
    draw(pen) {
      const box = (item, colour, least) => pen.box(colour, pen.x(item.start), item.chunk * tall,
        Math.max(least, pen.x(item.end) - pen.x(item.start)), Math.max(least, tall > 5 ? tall - 1 : tall));
      pen.faintly(0.2, () => stays.forEach((stay) => box(stay, colourOf("weights"), 0)));
      for (const move of moves) box(move, colourOf(move.role), 1.5);
    },
    describe(time, y) {
      const chunk = Math.max(0, Math.min(rows - 1, Math.floor(y / tall)));
      const own = moves.filter((move) => move.chunk === chunk);
      const closest = own.sort((a, b) => Math.abs(a.start - time) - Math.abs(b.start - time)).slice(0, 12);
      return [data.chunks[chunk], `${own.length} ${own.length === 1 ? "copy" : "copies"}`,
        ...closest.sort((a, b) => a.start - b.start).map((move) => swatched(colourOf(move.role),
          `${data.streams[move.stream]} ${move.role}, ${bytesText(move.bytes)}, at ${timeText(Math.max(1, move.start))}`))];
    },
  };
}

function axisLane() {
  return {
    title: "",
    height: 16,
    plain: true,
    draw(pen) {
      const wanted = ((pen.to - pen.from) * 90) / pen.width;
      const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(wanted))).find((n) => n >= wanted);
      const [scale, unit] = step >= 1e9 ? [1e9, "s"] : [1e6, "ms"];
      const digits = Math.max(0, -Math.floor(Math.log10(step / scale)));
      for (let time = Math.ceil(pen.from / step) * step; time <= pen.to; time += step) {
        pen.box("#aab3bd", Math.round(pen.x(time)), 3, 1, 13);
        pen.text("#59636e", `${(time / scale).toFixed(digits)} ${unit}`, pen.x(time) + 4, 9, pen.width - pen.x(time) - 4);
      }
    },
    describe: () => [],
  };
}

function lanesOf(section) {
  const others = [...data.streams.keys()]
    .filter((stream) => stream !== COMPUTE && section.shown.work.some((work) => work.stream === stream));
  return [axisLane(), memoryLane(section, DEVICE, 150), streamLane(section, COMPUTE), stallLane(section),
    ...others.map((stream) => streamLane(section, stream)), chunkLane(section), memoryLane(section, HOST, 60)];
}
