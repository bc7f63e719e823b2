// Shows the group that the URL names. It runs first, so the other scripts see only that group.
const readGroup = () => new URLSearchParams(location.hash.slice(1)).get("group");
const loadedGroup = readGroup();
for (const template of document.querySelectorAll("template[data-group]")) {
  if (template.dataset.group === loadedGroup) {
    document.getElementById("content").replaceChildren(template.content);
  }
}
document.documentElement.classList.remove("loading");

function openGroup(group) {
  // Each group has its own models and segments, so only the theme carries over.
  const { theme } = document.documentElement.dataset;
  const url = new URL(location.href);
  url.hash = new URLSearchParams({ group, ...(theme && { theme }) });
  history.pushState(null, "", url);
  location.reload();
}

document.getElementById("group")?.addEventListener("change", ({ target }) => {
  openGroup(target.value);
});
for (const link of document.querySelectorAll("a[data-group]")) {
  link.addEventListener("click", () => openGroup(link.dataset.group));
}
addEventListener("popstate", () => readGroup() !== loadedGroup && location.reload());
