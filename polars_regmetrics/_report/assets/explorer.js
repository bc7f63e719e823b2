// Searches, sorts and opens the segments. Every value and rank was computed with the report.
const { explorer, models, colors, metrics } = JSON.parse(
  document.getElementById("data").textContent,
);
const PAGE_SIZE = 15;
const FOUND_LABEL = "Found by the search";
const numberFormat = new Intl.NumberFormat("en-US", {
  minimumSignificantDigits: 3,
  maximumSignificantDigits: 3,
  maximumFractionDigits: 0,
  roundingPriority: "morePrecision",
});
const getElement = (id) => document.getElementById(id);
let state, metricIndex, modelIndex, matches;
let shownCount = PAGE_SIZE;

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const sendEvent = (type, detail) => document.dispatchEvent(new CustomEvent(type, { detail }));
const getColumnName = (index) => explorer.column[index] ?? FOUND_LABEL;
const getSql = (index) => [explorer.where[index], ...explorer.conditions].join(" AND ");
const getValues = (index, model = modelIndex) =>
  explorer.values[metricIndex][model].map((values) => values[index]);
const listScoredModels = () =>
  [...models.keys()].filter((model) => explorer.values[metricIndex][model]);

function formatValue(value) {
  if (value === null) return "undefined";
  const { isFraction } = metrics[metricIndex];
  const number = isFraction ? 100 * value : value;
  if (number === 0) return isFraction ? "0%" : "0";
  const isExtreme = Math.abs(number) < 1e-9 || Math.abs(number) >= 1e12;
  return (
    (isExtreme ? number.toExponential(2) : numberFormat.format(number)) + (isFraction ? "%" : "")
  );
}

function createValueCell([value, low, high]) {
  const interval = low === null ? "" : `${formatValue(low)} to ${formatValue(high)}`;
  return createElement("td", {}, formatValue(value), createElement("small", {}, interval));
}

function findMatches() {
  const normalize = (text) => text.toLowerCase().replace(/\s*=\s*/g, "=");
  // A comma separates alternatives, each of which has words that must all occur.
  const queries = (state.search ?? "").split(/,\s*(?!\d{3})/).map((text) => normalize(text).trim());
  const isExact = (index) => {
    const text = normalize(explorer.description[index]);
    return queries.some((query) => query && (text === query || text.endsWith(`=${query}`)));
  };
  const indices = [...explorer.n.keys()].filter((index) => {
    const text = normalize(explorer.description[index]);
    const isInColumn = !state.column || state.column === getColumnName(index);
    const isMatch = (query) => query.split(/\s+/).every((word) => text.includes(word));
    return isInColumn && queries.some((query, i) => (query || !i) && isMatch(query));
  });
  const [, , , ranks] = explorer.values[metricIndex][modelIndex];
  const keys = { segment: [...explorer.n.keys()], rows: explorer.n, value: ranks }[state.sort];
  const sign = state.order === "ascending" ? 1 : -1;
  return indices.sort(
    (a, b) =>
      isExact(b) - isExact(a) ||
      (keys[a] === null) - (keys[b] === null) ||
      sign * (keys[a] - keys[b]),
  );
}

function buildScale() {
  const values = [
    explorer.overall[metricIndex][modelIndex],
    ...matches.slice(0, shownCount).flatMap((index) => getValues(index).slice(0, 3)),
  ];
  const finite = values.filter((value) => value !== null);
  const [low, high] = [Math.min, Math.max].map((f) => finite.reduce((a, b) => f(a, b), finite[0]));
  return (value) => (100 * (value - low)) / (high - low || 1);
}

function createBar([value, low, high], scale) {
  const bar = createElement("div", { className: "bar", style: `color: ${colors[modelIndex]}` });
  const parts = { overall: explorer.overall[metricIndex][modelIndex], interval: low, dot: value };
  for (const [className, start] of Object.entries(parts).filter(([, start]) => start !== null)) {
    const width = className === "interval" ? `width: ${scale(high) - scale(low)}%` : "";
    bar.append(createElement("div", { className, style: `left: ${scale(start)}%; ${width}` }));
  }
  return createElement("td", { className: "bar-column" }, bar);
}

function openSegment(index) {
  sendEvent("requeststate", { changes: { segment: String(index) } });
  getElement("segment-detail").scrollIntoView({ block: "nearest" });
  getElement("segment-detail").focus({ preventScroll: true });
}

function renderList() {
  const scale = buildScale();
  const rows = matches.slice(0, shownCount).map((index) => {
    const properties = {
      type: "button",
      id: `segment-${index}`,
      onclick: () => openSegment(index),
    };
    const name = createElement("small", {}, explorer.column[index] === null ? FOUND_LABEL : "");
    return createElement(
      "tr",
      {
        className: explorer.pools.includes(index) ? "pool" : "",
        ariaCurrent: state.segment === String(index) ? "true" : null,
      },
      createElement(
        "th",
        { scope: "row" },
        createElement("button", properties, explorer.description[index]),
        name,
      ),
      createElement("td", {}, explorer.n[index].toLocaleString("en-US")),
      createValueCell(getValues(index)),
      createBar(getValues(index), scale),
    );
  });
  getElement("segments").tBodies[0].replaceChildren(...rows);
  const count = `${rows.length} of ${matches.length.toLocaleString("en-US")} segments`;
  getElement("segment-count").textContent = rows.length ? count : "No segment matches.";
  getElement("show-more").hidden = rows.length === matches.length;
}

function renderDetail() {
  const index = Number(state.segment);
  getElement("segment-detail").hidden = !Object.hasOwn(explorer.n, index);
  if (getElement("segment-detail").hidden) return;
  getElement("segment-name").textContent = explorer.description[index];
  getElement("segment-rows").textContent = `${explorer.n[index].toLocaleString("en-US")} rows`;
  getElement("segment-sql").textContent = getSql(index);
  getElement("copy-sql").textContent = "Copy SQL";
  const rows = listScoredModels().map((model) => {
    const swatch = createElement("span", {
      className: "swatch",
      style: `background: ${colors[model]}`,
    });
    return createElement(
      "tr",
      { ariaCurrent: model === modelIndex ? "true" : null },
      createElement("th", { scope: "row" }, swatch, models[model]),
      createValueCell(getValues(index, model)),
      createElement("td", {}, formatValue(explorer.overall[metricIndex][model])),
    );
  });
  getElement("segment-models").tBodies[0].replaceChildren(...rows);
}

function renderExplorer({ detail }) {
  const sort = ["segment", "rows"].includes(detail.sort) ? detail.sort : "value";
  state = { ...detail, sort, order: detail.order === "ascending" ? "ascending" : "descending" };
  metricIndex = metrics.findIndex(({ name }) => name === state.metric);
  modelIndex = models.indexOf(state.model);
  if (!explorer.values[metricIndex][modelIndex]) return;
  for (const name of ["search", "column"]) {
    if (getElement(name).value !== (state[name] ?? "")) getElement(name).value = state[name] ?? "";
  }
  for (const heading of document.querySelectorAll(".metric-heading")) {
    heading.textContent = metrics[metricIndex].heading;
  }
  for (const button of document.querySelectorAll("[data-sort]")) {
    button.parentElement.ariaSort = button.dataset.sort === sort ? state.order : null;
  }
  matches = findMatches();
  renderList();
  renderDetail();
}

function exportRows(name, pairs) {
  const header = [
    "column",
    "segment",
    "predicted",
    "metric",
    "n",
    "value",
    "value_lo",
    "value_hi",
    "where",
  ];
  const rows = pairs.map(([index, model]) => [
    ...[
      explorer.column[index],
      explorer.description[index],
      models[model],
      state.metric,
      explorer.n[index],
    ],
    ...getValues(index, model).slice(0, 3),
    getSql(index),
  ]);
  sendEvent("exporttable", { name, rows: [header, ...rows] });
}

function filterSegments(changes) {
  shownCount = PAGE_SIZE;
  sendEvent("requeststate", { changes, replacesEntry: true });
}

function sortSegments(sort) {
  const isAscending = sort === state.sort ? state.order === "descending" : sort === "segment";
  filterSegments({ sort, order: isAscending ? "ascending" : "descending" });
}

function attachListeners() {
  const names = new Set([...explorer.n.keys()].map(getColumnName));
  getElement("column").append(...[...names].map((name) => new Option(name, name)));
  for (const name of ["search", "column"]) {
    getElement(name).addEventListener("input", ({ target }) =>
      filterSegments({ [name]: target.value }),
    );
  }
  for (const button of document.querySelectorAll("[data-sort]")) {
    button.addEventListener("click", () => sortSegments(button.dataset.sort));
  }
  const actions = {
    "show-more": () => {
      shownCount *= 4;
      renderList();
    },
    "close-segment": () => {
      const { segment } = state;
      sendEvent("requeststate", { changes: { segment: "" } });
      (getElement(`segment-${segment}`) ?? getElement("search")).focus();
    },
    "copy-sql": () => {
      // Unlike the Clipboard API, this also works on plain HTTP and in a notebook's frame.
      const copyText = (event) => {
        // A copied selection has spaces in place of no-break spaces.
        event.clipboardData.setData("text/plain", getElement("segment-sql").textContent);
        event.preventDefault();
      };
      document.addEventListener("copy", copyText, { once: true });
      getSelection().selectAllChildren(getElement("segment-sql"));
      if (document.execCommand("copy")) getElement("copy-sql").textContent = "Copied";
    },
    "export-segments": () =>
      exportRows(
        "segments",
        matches.map((index) => [index, modelIndex]),
      ),
    "export-models": () =>
      exportRows(
        "segment",
        listScoredModels().map((m) => [state.segment, m]),
      ),
  };
  for (const [id, action] of Object.entries(actions))
    getElement(id).addEventListener("click", action);
  document.addEventListener("statechange", renderExplorer);
}

if (getElement("segments")) attachListeners();
