// Shows the values of a chart's mark: the nearest to the mouse or a tap, or the next by arrow key.
const STEPS = {
  ArrowRight: 1,
  ArrowDown: 1,
  ArrowLeft: -1,
  ArrowUp: -1,
  Home: -Infinity,
  End: Infinity,
};
const readout = Object.assign(document.createElement("div"), {
  className: "readout",
  role: "status",
});
const marker = Object.assign(document.createElement("div"), { className: "marker" });
let currentMark = null;

const listMarks = (chart) => [...chart.querySelectorAll(".role-mark > [aria-label]")];

function getCenter(mark) {
  const { left, top, width, height } = mark.getBoundingClientRect();
  return [left + width / 2, top + height / 2];
}

function hideReadout() {
  currentMark = null;
  readout.remove();
  marker.remove();
}

function showReadout(chart, mark) {
  if (!mark) return;
  const figure = chart.parentElement;
  const bounds = figure.getBoundingClientRect();
  const [x, y] = getCenter(mark);
  currentMark = mark;
  if (readout.parentElement !== figure) figure.append(marker, readout);
  readout.textContent = mark.ariaLabel.replaceAll("; ", "\n");
  const maxLeft = bounds.width - readout.offsetWidth;
  const left = Math.max(0, Math.min(x - bounds.left - readout.offsetWidth / 2, maxLeft));
  marker.style.cssText = `left: ${x - bounds.left}px; top: ${y - bounds.top}px`;
  readout.style.cssText = `left: ${left}px; top: ${y - bounds.top}px`;
}

function showNearestMark({ currentTarget: chart, clientX, clientY }) {
  const marks = listMarks(chart);
  const distances = marks.map((mark) => {
    const { left, right, top, bottom } = mark.getBoundingClientRect();
    const gap = Math.hypot(
      Math.max(left - clientX, clientX - right, 0),
      Math.max(top - clientY, clientY - bottom, 0),
    );
    // Among marks that contain the pointer, the one whose center is nearest wins.
    return gap + Math.hypot((left + right) / 2 - clientX, (top + bottom) / 2 - clientY) / 1000;
  });
  showReadout(chart, marks[distances.indexOf(Math.min(...distances))]);
}

function showNextMark(event) {
  if (event.key === "Escape") hideReadout();
  if (!Object.hasOwn(STEPS, event.key)) return;
  event.preventDefault();
  const marks = listMarks(event.currentTarget);
  const index = marks.indexOf(currentMark) + STEPS[event.key];
  showReadout(event.currentTarget, marks[Math.max(0, Math.min(index, marks.length - 1))]);
}

for (const chart of document.querySelectorAll(".chart")) {
  chart.addEventListener("pointermove", showNearestMark);
  chart.addEventListener("pointerdown", showNearestMark);
  chart.addEventListener(
    "pointerleave",
    ({ pointerType }) => pointerType === "mouse" && hideReadout(),
  );
  chart.addEventListener("keydown", showNextMark);
  chart.addEventListener("blur", () => chart.parentElement.contains(readout) && hideReadout());
}
document.addEventListener("statechange", hideReadout);
