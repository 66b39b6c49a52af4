const tree = data.tree;
const MOST_ROWS = 3000, FIRST_ROWS = 24, ICICLE_LEVELS = 7, ICICLE_ROW = 28;
const view = { mode: tree.mode, sort: null, descending: true, open: new Set([tree.root]), zoom: tree.root };
const format = (column, value) => (tree.columns[column].bytes ? formatBytes(value) : formatCount(value));
const nameOf = (module) => tree.names[module] || "(model)";
const childrenOf = (module) => tree.runs[module].flat();
const differs = (module) =>
  tree.columns.some((_, column) => tree.modes.owner.values[column][module] !== tree.modes.caller.values[column][module]);

function sortedRuns(module, foldRepeats) {
  const runs = foldRepeats ? [...tree.runs[module]] : childrenOf(module).map((child) => [child]);
  if (view.sort === null) return runs;
  const texts = { module: tree.names, type: tree.types }[view.sort];
  const values = tree.modes[view.mode].values[view.sort];
  const compare = texts
    ? (a, b) => texts[a[0]].localeCompare(texts[b[0]], undefined, { numeric: true })
    : (a, b) => values[a[0]] * a.length - values[b[0]] * b.length;
  return runs.sort((a, b) => (view.descending ? -1 : 1) * compare(a, b));
}

// The modules that match the filter, and their parents; null when there is no filter.
function matching() {
  const wanted = byId("filter").value.trim().toLowerCase();
  if (!wanted) return null;
  const kept = new Set([tree.root]);
  tree.names.forEach((name, module) => {
    if (!`${name} ${tree.types[module]}`.toLowerCase().includes(wanted)) return;
    for (let each = module; each >= 0 && !kept.has(each); each = tree.parents[each]) kept.add(each);
  });
  return kept;
}

function visibleRows() {
  const kept = matching(), foldRepeats = byId("repeats").checked && !kept, rows = [];
  (function visit(run, level) {
    const open = kept ? true : view.open.has(run[0]);
    rows.push({ run, level, open, fixed: Boolean(kept) });
    if (!open) return;
    for (const child of sortedRuns(run[0], foldRepeats)) if (!kept || kept.has(child[0])) visit(child, level + 1);
  })([tree.root], 0);
  return rows;
}

function valueCell(module, column, uncalled) {
  const mode = tree.modes[view.mode], value = mode.values[column][module], missing = mode.missing[column][module];
  if (column > 0 && uncalled && !missing) return element("td", { class: "number muted", title: "never called" }, "–");
  const share = (100 * value) / (mode.values[column][0] || 1);
  const [owner, caller] = ["owner", "caller"].map((each) => tree.modes[each].values[column][module].toLocaleString("en"));
  const exact = owner === caller ? owner : `owner ${owner}, caller ${caller}`;
  const title = `${exact} (${share.toFixed(1)}%)${missing ? `; incomplete: ${missing}` : ""}`;
  const mark = missing ? [element("span", { class: "mark" }, "*")] : [];
  return element("td", { class: "number share", style: `--share: ${share}%`, title }, format(column, value), ...mark);
}

function treeRow({ run, level, open, fixed }, uncalled) {
  const module = run[0], name = element("td", { class: "name", style: `padding-left: ${6 + 16 * level}px` });
  if (tree.runs[module].length && !fixed) {
    const label = `${open ? "Fold" : "Unfold"} ${nameOf(module)}`;
    name.append(element("button", { class: "toggle", "aria-expanded": open, "aria-label": label }, open ? "▾" : "▸"));
  } else {
    name.append(element("span", { class: "toggle" }));
  }
  name.append(nameOf(module));
  if (run.length > 1) {
    const title = `${run.length} equal blocks, up to ${nameOf(run.at(-1))}; the figures are those of one`;
    name.append(element("span", { class: "repeat", title }, `×${run.length}`));
  }
  const cells = tree.columns.map((_, column) => valueCell(module, column, uncalled.has(module)));
  const attributes = { "data-module": module, class: differs(module) ? "differs" : "" };
  return element("tr", attributes, name, element("td", { class: "muted" }, tree.types[module]), ...cells);
}

function drawTree() {
  const keys = [["module", "module"], ["type", "type"], ...tree.columns.map((column, index) => [index, column.title])];
  const headings = keys.map(([key, title]) => {
    const order = view.sort !== key ? "none" : view.descending ? "descending" : "ascending";
    const heading = element("th", { class: typeof key === "number" ? "number" : "", "aria-sort": order }, element("button", {}, title));
    heading.addEventListener("click", () => {
      view.descending = view.sort === key ? !view.descending : typeof key === "number";
      view.sort = key;
      drawTree();
    });
    return heading;
  });
  const rows = visibleRows(), uncalled = new Set(tree.modes[view.mode].uncalled);
  byId("tree").tHead.replaceChildren(element("tr", {}, ...headings));
  byId("tree").tBodies[0].replaceChildren(...rows.slice(0, MOST_ROWS).map((row) => treeRow(row, uncalled)));
  const differing = tree.names.filter((_, module) => differs(module)).length;
  byId("tree-note").textContent =
    (rows.length > MOST_ROWS ? `The first ${MOST_ROWS} of ${rows.length} rows; filter to see the others. ` : "") +
    (differing ? `Modules that differ between owner and caller are highlighted (${differing}).` : "Owner and caller agree on every module.");
}

// Always by owner: only then do a module's children add up to no more than the module.
function drawIcicle() {
  const column = Number(byId("icicle-metric").value), values = tree.modes.owner.values[column], blocks = [];
  let levels = 0;
  (function place(run, left, width, level, hue) {
    levels = Math.max(levels, level + 1);
    const module = run[0], repeat = run.length > 1 ? ` ×${run.length}` : "";
    const own = level ? nameOf(module).slice(tree.names[tree.parents[module]].length).replace(/^\./, "") : nameOf(module);
    const figure = `${format(column, values[module])}${repeat}`;
    const block = element("div", {
      style: `left: ${left}%; width: ${width}%; top: ${level * ICICLE_ROW}px; background: ${width > 90 ? "#d5dbe4" : `hsl(${hue} 62% ${70 + 3 * level}%)`}`,
      title: `${nameOf(module)} (${tree.types[module]}): ${figure}`,
    }, width > 12 ? `${own} · ${figure}` : width > 3 ? own + repeat : "");
    block.addEventListener("click", () => {
      view.zoom = level || module === tree.root ? module : tree.parents[module];
      drawIcicle();
    });
    blocks.push(block);
    const runs = byId("repeats").checked ? tree.runs[module] : childrenOf(module).map((child) => [child]);
    const amount = (each) => values[each[0]] * each.length;
    const total = Math.max(values[module], runs.reduce((sum, each) => sum + amount(each), 0)) || 1;
    for (const child of level + 1 < ICICLE_LEVELS ? runs : []) {
      const share = (width * amount(child)) / total;
      if (share > 0.15) place(child, left, share, level + 1, width > 45 ? 215 - 1.9 * (left + share / 2) : hue);
      left += share;
    }
  })([view.zoom], 0, 100, 0, 215);
  byId("icicle").replaceChildren(...blocks);
  byId("icicle").style.height = `${levels * ICICLE_ROW}px`;
}

// Opens level after level while the table stays short.
for (;;) {
  const rows = visibleRows(), closed = rows.filter((row) => !row.open && tree.runs[row.run[0]].length);
  const more = closed.reduce((sum, row) => sum + tree.runs[row.run[0]].length, 0);
  if (!closed.length || rows.length + more > FIRST_ROWS) break;
  for (const row of closed) view.open.add(row.run[0]);
}

byId("tree").tBodies[0].addEventListener("click", (event) => {
  const module = event.target.closest("td.name")?.parentNode.dataset.module;
  if (module === undefined || !window.getSelection().isCollapsed) return;
  if (!view.open.delete(Number(module))) view.open.add(Number(module));
  drawTree();
  document.querySelector(`tr[data-module="${module}"] button`)?.focus();
});
for (const [id, open] of [["expand", [...tree.names.keys()]], ["collapse", [tree.root]]]) {
  byId(id).addEventListener("click", () => {
    view.open = new Set(open);
    drawTree();
  });
}
for (const radio of document.getElementsByName("mode")) {
  radio.checked = radio.value === view.mode;
  radio.addEventListener("change", () => {
    view.mode = radio.value;
    drawTree();
  });
}
byId("filter").addEventListener("input", drawTree);
for (const draw of [drawTree, drawIcicle]) byId("repeats").addEventListener("change", draw);
byId("icicle-metric").append(...tree.columns.map((column, index) => element("option", { value: index }, column.title)));
byId("icicle-metric").value = tree.lead;
byId("icicle-metric").addEventListener("change", drawIcicle);
drawTree();
drawIcicle();
