// Saves a table as CSV. Other scripts send "exporttable" with a name and rows.
const { tables } = JSON.parse(document.getElementById("data").textContent);

function formatCell(value) {
  if (typeof value !== "string") return value ?? "";
  // An apostrophe keeps a spreadsheet from running the text as a formula.
  const text = /^\s*[=+\-@\t\r]/.test(value) ? `'${value}` : value;
  return `"${text.replaceAll('"', '""')}"`;
}

function saveTable(name, rows) {
  const lines = rows.map((row) => `${row.map(formatCell).join(",")}\r\n`);
  // Excel reads UTF-8 only after a byte order mark.
  const url = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  const download = `${name.replace(/[^\p{L}\p{N}]+/gu, "-").replace(/^-|-$/g, "")}.csv`;
  Object.assign(document.createElement("a"), { href: url, download }).click();
  URL.revokeObjectURL(url);
}

document.addEventListener("exporttable", ({ detail }) => saveTable(detail.name, detail.rows));
for (const button of document.querySelectorAll("[data-table]")) {
  button.addEventListener("click", () => {
    const columns = tables[button.dataset.table];
    saveTable(
      button.dataset.filename,
      columns[0].map((_, row) => columns.map((cells) => cells[row])),
    );
  });
}
