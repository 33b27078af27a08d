// Uses a trace page as a reader would, and leaves what it saw as JSON in place of the page.
(() => {
  const text = (selector) => document.querySelector(selector).textContent;
  const lane = (name) => document.querySelector(`canvas[aria-label="${name}"]`);
  const pointer = (type, name, share) => {
    const { left, top, width } = lane(name).getBoundingClientRect();
    lane(name).dispatchEvent(new PointerEvent(type, { bubbles: true, clientX: left + share * width, clientY: top + 5 }));
  };
  const tipsAlong = (name) => Array.from({ length: 100 }, (_, i) => {
    pointer("pointermove", name, i / 100);
    return text("#tip");
  }).join("\n");
  const painted = (canvas) => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.some(Boolean);
  const picture = () => lane("compute").toDataURL();
  const canvases = () => [...document.querySelectorAll("canvas")];

  const seen = {
    model: text("#model"), run: text("#run"), memory: text("#memory-answer"), idle: text("#idle-answer"),
    idleTable: text("#idle-table"),
    tabs: [...document.querySelectorAll("#sections button")].map((tab) => tab.textContent),
    lanes: canvases().filter(painted).map((canvas) => canvas.getAttribute("aria-label")),
    peak: Math.max(...data.sections.flatMap((section) =>
      memorySamples(unpackSection(section).shown, DEVICE).map((sample) => sample.total))),
    scrollsSideways: document.documentElement.scrollWidth > window.innerWidth,
  };
  seen.tips = Object.fromEntries(seen.lanes.map((name) => [name, tipsAlong(name)]));

  const whole = picture();
  pointer("pointerdown", "compute", 0.2);
  pointer("pointerup", "compute", 0.4);
  seen.dragZooms = picture() !== whole;
  document.getElementById("whole").click();
  seen.zoomsOut = picture() === whole;
  [...document.querySelectorAll("#stall-table tr")].at(-1).click();
  seen.stallZooms = picture() !== whole;
  seen.tabPictures = new Set([...document.querySelectorAll("#sections button")].map((tab) => {
    tab.click();
    return picture();
  })).size;
  const rankButtons = () => [...document.querySelectorAll("#rank-table button")];
  seen.rankViews = rankButtons().map((_, index) => {
    rankButtons()[index].click();
    return [text('#rank-table [aria-pressed="true"]'), text("#run"), document.querySelectorAll("#sections button").length];
  });
  seen.marquees = document.querySelectorAll("marquee").length;
  const escaped = JSON.stringify(seen).replace(/[<>&]/g, (letter) => `\\u00${letter.charCodeAt(0).toString(16)}`);
  document.body.replaceChildren(`seen:${escaped}:end`);
})();
