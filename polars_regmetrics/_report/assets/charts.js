// Draws the charts that are shown, one at a time and the nearest first, so that input stays quick.
const { charts } = JSON.parse(document.getElementById("data").textContent);
const config = {
  background: null,
  font: getComputedStyle(document.body).fontFamily,
  view: { stroke: null },
  axis: { labelFontSize: 11, labelOverlap: true, titleFontSize: 12, titleFontWeight: "normal" },
  axisQuantitative: { tickCount: 5, labelSeparation: 6 },
  legend: { labelFontSize: 12, titleFontWeight: "normal" },
};
const elements = [...document.querySelectorAll(".chart")];
const views = new Map();
const drawnKeys = new Map();
let state;
let isDrawing = false;

function getParameters(element) {
  const values = { model: state.model, segment: Number(state.segment ?? 0) };
  const parameters = charts[element.dataset.chart].params ?? [];
  return parameters.map(({ name }) => ({ name, value: values[name] }));
}

const getKey = (element) => JSON.stringify([element.clientWidth, getParameters(element)]);
const getDistance = (element) => Math.abs(element.getBoundingClientRect().top - innerHeight / 3);

async function drawChart(element) {
  const [width, params] = [element.clientWidth, getParameters(element)];
  const isResized = width !== views.get(element)?.width;
  drawnKeys.set(element, getKey(element));
  if (isResized) {
    views.get(element)?.finalize();
    const autosize = { type: "fit-x", contains: "padding" };
    const spec = {
      ...structuredClone(charts[element.dataset.chart]),
      width,
      params,
      autosize,
      config,
    };
    const options = { actions: false, renderer: "svg", tooltip: false, defaultStyle: false };
    views.set(element, { ...(await vegaEmbed(element, spec, options)), width });
    // A screen reader gets the values from the readout, instead of from thousands of marks.
    element.querySelector("svg").ariaHidden = "true";
    return;
  }
  const { view } = views.get(element);
  for (const { name, value } of params) view.signal(name, value);
  await view.runAsync();
}

async function drawCharts() {
  if (isDrawing || !state) return;
  isDrawing = true;
  delete document.body.dataset.drawn;
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve));
    const stale = elements.filter(
      (each) => each.clientWidth && drawnKeys.get(each) !== getKey(each),
    );
    if (!stale.length) break;
    const [nearest] = stale.sort((a, b) => getDistance(a) - getDistance(b));
    await drawChart(nearest).catch(reportError);
  }
  isDrawing = false;
  document.body.dataset.drawn = "true";
}

document.addEventListener("statechange", ({ detail }) => {
  state = detail;
  drawCharts();
});
new ResizeObserver(drawCharts).observe(document.querySelector("main"));
