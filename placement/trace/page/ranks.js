// All ranks side by side, and the choice of the one that the rest of the page shows.

function rankRow(rank, index, timeline) {
  const button = element("button", rank.rank);
  button.setAttribute("aria-pressed", rank === data);
  button.addEventListener("click", () => showRank(index, timeline));
  const step = rank.step[side];
  const talking = rank.communication[side];
  const waiting = sum(rank.stalls.filter((stall) => !stall.forRanks).map((stall) => stall[side]));
  const parts = [["computing", colourOf("backward"), step - talking - waiting],
    ["with other ranks", colourOf("communication"), talking], ["other stalls", colourOf("reserve"), waiting]];
  const [, track] = bar("", parts, slowestStep(), timeText);
  return tableRow([button, track, ...parts.map(([, , time]) => shareText(time, step)), timeText(step),
    ...rank.memory.map(({ measured, planned }) => bytesText(measured ?? planned))]);
}

function showRank(index, timeline) {
  data = ranks[index];
  if (ranks.length > 1) {
    document.getElementById("ranks").hidden = false;
    const hadFocus = document.getElementById("ranks").contains(document.activeElement);
    fill("rank-table",
      tableRow(["", "", swatched(colourOf("backward"), "computing"), swatched(colourOf("communication"), "with other ranks"),
        swatched(colourOf("reserve"), "other stalls"), "step", deviceName, "host"], { tag: "th" }),
      ...ranks.map((rank, i) => rankRow(rank, i, timeline)));
    if (hadFocus) document.querySelector('#rank-table [aria-pressed="true"]').focus();
  }
  showSummary();
  timeline.open();
}
