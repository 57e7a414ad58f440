"use strict";
// Text from the report is only ever given to textContent.

const ROWS_PER_DRAW = 200;
const MAX_ROWS_UNFOLDED = 60; // when the page opens
const SEVERITIES = ["error", "warning", "note"];
// Widths are in characters.
const NAME_WIDTH = { least: 18, most: 90 }; // a longer name wraps, down to the least
const MAX_TITLE_WIDTH = 24;
const MAX_CELL_WIDTH = 44;
const REMARK_WIDTH = 22;
const NON_FINITE = /\b(nan|inf)\b/i;
const narrow = matchMedia("screen and (max-width: 44rem)");
let isPrinting = false;

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function histogram(bins) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", `0 0 ${bins.length} 16`);
  svg.setAttribute("preserveAspectRatio", "none");
  path.setAttribute("d", bins.map((height, x) => `M${x} 16v${-height}h.85v${height}z`).join(""));
  svg.append(path);
  return svg;
}

// A word with *, ? or [abc] is also a glob, which must end where a part of the name ends.
function globOf(word) {
  const source = word.replace(/\*+|\[!?[^\]\\]+\]|[^\w]/gu, (token) => {
    if (token[0] === "*") return ".*";
    if (token === "?") return ".";
    return token[0] === "[" && token.length > 1 ? token.replace("[!", "[^") : token.replace(/[$()+.[\\\]^{|}]/, "\\$&");
  });
  try {
    return new RegExp(`${source.replace(/^\.\*/, "")}(?![^./])`);
  } catch {
    return null; // a range such as [9-0]
  }
}

// Return a test of a row's text, which has a line for each cell. Shapes and dtypes may be pasted from Python.
function filterOf(query) {
  const shapes = query
    .replace(/torch\.Size\((\[[\d, ]+\])\)/gi, "$1")
    .replace(/\btorch\./gi, "")
    .replace(/[[(]?(\d+(?:, *\d+)+)[\])]?/g, (_, sizes) => sizes.replace(/, */g, "x"));
  const readings = [...new Set([query, shapes])].map((reading) =>
    searchable(reading).split(/\s+/).filter(Boolean).map((word) => [word, /[*?[]/.test(word) && globOf(word)]),
  );
  const has = (text, [word, glob]) => text.includes(word) || (glob && text.split("\n").some((line) => glob.test(line)));
  return (text) => readings.some((words) => words.every((word) => has(text, word)));
}

function searchable(text) {
  return text.toLowerCase().replaceAll("×", "x");
}

function longest(rows, lengthOf) {
  return rows.reduce((most, row) => Math.max(most, lengthOf(row)), 0);
}

class Table {
  constructor(container) {
    const [columns, ...batches] = [...container.querySelectorAll("script")].map((script) => JSON.parse(script.textContent));
    this.container = container;
    this.columns = columns.map(([title, isNumber, isMinor]) => ({ title, isNumber, isMinor }));
    this.foldedInFilter = new Set(); // a filter unfolds everything else
    this.rows = batches.flat().map(rowOf);
    this.sort = null;
    this.linkRows();
    this.unfold();
    this.measureColumns();
    this.build();
    this.redraw();
  }

  linkRows() {
    const ancestors = [];
    for (const row of this.rows) {
      row.parent = ancestors[row.depth - 1];
      row.size = 0;
      ancestors[row.depth] = row;
      if (row.parent) row.parent.size += 1;
      const rank = SEVERITIES.indexOf(row.mark);
      for (let above = row.parent; above && rank >= 0; above = above.parent) {
        above.innerSeverity = Math.min(above.innerSeverity ?? rank, rank);
        above.innerFindings = (above.innerFindings ?? 0) + 1;
      }
    }
    this.isNested = this.rows.some((row) => row.size);
    this.hasManyMarks = this.rows.filter((row) => row.mark).length > MAX_ROWS_UNFOLDED;
  }

  // Unfold level by level, small groups first, while there is room. Then unfold the first findings,
  // unless they are so many that the folded groups, with their counts, say more.
  unfold() {
    let shown = this.rows.filter((row) => !row.parent).length;
    const groups = this.rows.filter((row) => row.size);
    for (let depth = 0; groups.some((row) => row.depth === depth); depth += 1) {
      const level = groups.filter((row) => row.depth === depth && (!row.parent || row.parent.isOpen));
      const sizes = [...new Set(level.map((row) => row.size))].sort((a, b) => a - b);
      for (const size of sizes) {
        const sameSize = level.filter((row) => row.size === size);
        if (shown + sameSize.length * size > MAX_ROWS_UNFOLDED && shown > 1) break;
        sameSize.forEach((row) => (row.isOpen = true));
        shown += sameSize.length * size;
      }
    }
    if (!this.hasManyMarks) this.rows.filter((row) => row.mark).slice(0, 5).forEach((row) => this.openTo(row));
  }

  openTo(row) {
    for (let above = row.parent; above; above = above.parent) above.isOpen = true;
  }

  measureColumns() {
    this.columns.slice(1).forEach((column, index) => {
      const cells = this.rows.map((row) => row.cells[index]).filter(Boolean);
      column.width = longest(cells, (cell) => (cell.bins ? 10 : textOf(cell).length));
      column.hasBars = cells.some((cell) => cell.share !== undefined);
    });
  }

  build() {
    const title = this.container.dataset.title;
    const refilter = () => {
      this.foldedInFilter.clear();
      this.refresh();
    };
    this.filter = make("input", { type: "search", placeholder: "Filter  /", oninput: refilter });
    this.filter.setAttribute("aria-label", `Filter ${title}`);
    this.filter.onkeydown = (event) => {
      if (event.key === "ArrowDown" || event.key === "Enter") this.focus(this.shown[0], event);
    };
    this.onlyMarked = make("input", { type: "checkbox", onchange: refilter });
    this.allColumns = make("input", { type: "checkbox", onchange: () => this.redraw() });
    this.status = make("output");
    const tools = make("div", { className: "tools" }, this.filter);
    for (const [text, isOpen] of this.isNested ? [["Unfold all", true], ["Fold all", false]] : []) {
      tools.append(make("button", { type: "button", onclick: () => this.setAllOpen(isOpen) }, text));
    }
    if (this.rows.some((row) => SEVERITIES.includes(row.mark))) {
      tools.append(make("label", {}, this.onlyMarked, " with findings"));
    }
    const hasMinor = this.columns.some((column) => column.isMinor && column.width);
    if (hasMinor) tools.append(make("label", { className: "if-narrow" }, this.allColumns, " all columns"));
    tools.append(this.status);
    this.head = make("tr");
    this.body = make("tbody", { onclick: (event) => this.onClick(event), onkeydown: (event) => this.onKey(event) });
    this.table = make("table", {}, make("thead", {}, this.head), this.body);
    this.table.setAttribute("role", "treegrid");
    this.table.setAttribute("aria-label", title);
    this.scroller = make("div", { className: "scroller" }, this.table);
    if (this.rows.length <= 6 && !this.isNested) tools.replaceChildren(...tools.querySelectorAll(".if-narrow"));
    this.container.append(tools, this.scroller);
    this.scroller.onscroll = () => {
      const { scrollTop, clientHeight, scrollHeight } = this.scroller;
      if (scrollTop + clientHeight > scrollHeight - 400) this.extend();
    };
  }

  redraw(around) {
    this.drawHead();
    this.refresh(around);
  }

  drawHead() {
    const isFilled = this.columns.some((column) => column.width);
    const hidesMinor = narrow.matches && !this.allColumns.checked && !isPrinting;
    this.visibleColumns = [...this.columns.keys()].filter((index) => {
      const { width, isMinor } = this.columns[index];
      if (!index || (!isFilled && this.columns.length === 2)) return true;
      return width && !(isMinor && hidesMinor && this.sort?.index !== index);
    });
    const cells = this.visibleColumns.map((index) => {
      const { title, isNumber, hasBars } = this.columns[index];
      const button = make("button", { type: "button", onclick: () => this.sortBy(index) }, title);
      const content = title && !isPrinting ? button : title; // a button is blank where a header repeats on paper
      const cell = make("th", { scope: "col", className: hasBars ? "bar" : isNumber ? "number" : "" }, content);
      if (this.sort?.index === index) cell.setAttribute("aria-sort", this.sort.direction > 0 ? "ascending" : "descending");
      return cell;
    });
    if (isFilled || cells.length === 1) cells.push(make("th"));
    cells.at(-1).className = "remark";
    this.head.replaceChildren(...cells);
    this.setWidths(isFilled);
  }

  // The style sheet fits the rows to a screen or to paper from these widths.
  setWidths(isFilled) {
    const padded = (characters) => `calc(${characters}ch + 2 * var(--padding))`;
    const name = longest(this.rows, (row) => (this.sort ? row.path.length : row.label.length + (this.isNested ? 2 + 2 * row.depth : 0)));
    const widths = isFilled ? [] : [padded(Math.min(longest(this.rows, (row) => row.note?.length ?? 0), REMARK_WIDTH))];
    this.visibleColumns.forEach((index, place) => {
      if (!index || !isFilled) return;
      const column = this.columns[index];
      const title = column.title.length + (this.sort?.index === index ? 2 : 0);
      const width = Math.max(Math.min(title, MAX_TITLE_WIDTH), Math.min(column.width, MAX_CELL_WIDTH));
      column.cssWidth = column.hasBars ? `calc(${padded(width)} + var(--bar))` : padded(width);
      this.head.children[place].style.setProperty("--width", column.cssWidth);
      widths.push(column.cssWidth);
    });
    const { style } = this.table;
    style.setProperty("--name", padded(Math.min(Math.max(name, this.columns[0].title.length + 2), NAME_WIDTH.most) + 1));
    style.setProperty("--least-name", `min(var(--name), ${padded(NAME_WIDTH.least)})`);
    style.setProperty("--cells", `calc(1px + ${widths.join(" + ") || "0px"})`);
  }

  // Each click moves on: one direction, the other, and back to the tree.
  sortBy(index) {
    const first = this.rows.some((row) => cellOf(row, index)?.value !== undefined) ? -1 : 1;
    const isSame = this.sort?.index === index;
    this.sort = !isSame ? { index, direction: first } : this.sort.direction === first ? { index, direction: -first } : null;
    this.redraw();
    (this.head.children[this.visibleColumns.indexOf(index)] ?? this.head).querySelector("button")?.focus();
  }

  // A sorted table is flat, so folding goes back to the tree.
  setAllOpen(isOpen) {
    this.sort = null;
    for (const row of this.rows.filter((row) => row.size)) this.setOpen(row, isOpen);
    this.redraw();
  }

  // Figures are left out, or "768" would find 0.0768. A count of NaN is found by its column's title.
  searchText(row) {
    const cells = row.cells.map((cell, index) => {
      const { title, isNumber } = this.columns[index + 1];
      const text = textOf(cell);
      if (isNumber && text && NON_FINITE.test(title)) return title;
      return !isNumber || index < 3 || NON_FINITE.test(text) ? text : "";
    });
    return searchable([row.path, row.size ? "" : row.note, ...cells].join("\n"));
  }

  sortKey(row, index) {
    if (!index) return row.path;
    const cell = cellOf(row, index);
    if (cell !== undefined || this.columns.length > 2) return cell?.value ?? textOf(cell);
    return row.note && Number.isFinite(+row.note) ? +row.note : (row.note ?? "");
  }

  visibleRows() {
    const query = this.filter.value.trim();
    const isFound = filterOf(query);
    const matches = (row) => {
      if (this.onlyMarked.checked && !SEVERITIES.includes(row.mark)) return false;
      return !query || isFound((row.text ??= this.searchText(row)));
    };
    this.isFiltered = query !== "" || this.onlyMarked.checked;
    if (this.sort) {
      const { index, direction } = this.sort;
      const order = new Intl.Collator("en", { numeric: true }).compare;
      const rank = (key) => (key === "" ? 2 : typeof key === "string" ? 1 : 0);
      const keyed = this.rows.filter((row) => (!row.size || row.cells.length) && matches(row)).map((row) => [this.sortKey(row, index), row]);
      keyed.sort(([a], [b]) => rank(a) - rank(b) || direction * (rank(a) ? order(a, b) : a - b));
      this.matched = keyed.length;
      return keyed.map(([, row]) => row);
    }
    const kept = new Set();
    this.matched = 0;
    for (const row of this.isFiltered ? this.rows.filter(matches) : []) {
      this.matched += !row.size;
      for (let above = row; above && !kept.has(above); above = above.parent) kept.add(above);
    }
    return this.rows.filter((row) => {
      row.isShown = (!this.isFiltered || kept.has(row)) && (!row.parent || (row.parent.isShown && this.isOpen(row.parent)));
      return row.isShown;
    });
  }

  // Paper cannot be unfolded, so it gets every row that the reader has not folded.
  isOpen(row) {
    if (this.isFiltered) return !this.foldedInFilter.has(row);
    return isPrinting ? row.isOpen !== false : Boolean(row.isOpen);
  }

  setOpen(row, isOpen) {
    if (!this.isFiltered) row.isOpen = isOpen;
    else if (isOpen) this.foldedInFilter.delete(row);
    else this.foldedInFilter.add(row);
  }

  refresh(around) {
    this.shown = this.visibleRows();
    const index = this.shown.indexOf(around);
    if (index < this.start || index >= this.end) this.start = index < ROWS_PER_DRAW ? 0 : index - ROWS_PER_DRAW / 2;
    this.start ??= 0;
    this.end = this.start;
    const leaves = this.rows.filter((row) => !row.size).length.toLocaleString("en");
    this.status.textContent = this.isFiltered ? `${this.matched.toLocaleString("en")} of ${leaves} rows` : `${leaves} rows`;
    this.table.className = this.isNested && !this.sort ? "nested" : "";
    const top = index < 0 ? 0 : this.scroller.scrollTop;
    this.body.replaceChildren(...(this.start ? [this.button(`${this.start.toLocaleString("en")} earlier rows`, this.shown[this.start - 1])] : []));
    do this.extend();
    while ((isPrinting || this.end <= index + ROWS_PER_DRAW / 4) && this.end < this.shown.length);
    this.scroller.scrollTop = top;
    const current = around ?? this.shown[0];
    if (current?.element) current.element.tabIndex = 0;
  }

  button(text, row) {
    const button = make("button", { type: "button", onclick: () => this.focus(row) }, text);
    return make("tr", { className: "more" }, make("td", { colSpan: this.head.children.length }, button));
  }

  extend() {
    const rows = this.shown.slice(this.end, this.end + ROWS_PER_DRAW);
    this.end += rows.length;
    this.body.append(...rows.map((row) => this.draw(row)));
  }

  draw(row) {
    const label = this.sort ? row.path : row.label;
    const line = make("tr", { row, tabIndex: -1 }, make("td", { title: row.path === row.label ? "" : row.path }, ...breakable(label)));
    if (row.mark) line.className = `marked ${row.mark}`;
    else if (row.innerSeverity !== undefined) line.className = `contains ${SEVERITIES[row.innerSeverity]}`;
    line.classList.toggle("has-cells", row.cells.length > 0);
    if (!this.sort) {
      line.style.setProperty("--depth", row.depth);
      line.setAttribute("aria-level", row.depth + 1);
      if (row.size) line.setAttribute("aria-expanded", this.isOpen(row));
    }
    for (const index of this.visibleColumns.filter((index) => index && index <= row.cells.length)) {
      line.append(drawCell(row.cells[index - 1], this.columns[index]));
    }
    const colSpan = this.head.children.length - line.children.length;
    const isPlain = !row.size && row.cells.length < this.columns.length - 1;
    const inner = this.hasManyMarks && row.innerFindings;
    const marks = inner && `findings in ${inner.toLocaleString("en")} ${inner === 1 ? "row" : "rows"}`;
    const note = [row.note, marks].filter(Boolean).join(", ");
    if (colSpan) line.append(make("td", { colSpan, className: isPlain ? "remark plain" : "remark" }, note));
    row.element = line;
    return line;
  }

  focus(row, event) {
    event?.preventDefault();
    if (!row) return;
    if (row.element?.parentNode !== this.body) this.refresh(row);
    this.body.querySelectorAll("[tabindex='0']").forEach((line) => (line.tabIndex = -1));
    row.element.tabIndex = 0;
    row.element.focus();
  }

  toggle(row) {
    this.setOpen(row, !this.isOpen(row));
    this.refresh(row);
    this.focus(row);
  }

  onClick(event) {
    const row = event.target.closest("tr")?.row;
    if (row?.size && !this.sort && getSelection().isCollapsed) this.toggle(row);
  }

  onKey(event) {
    const row = event.target.row;
    if (!row || event.ctrlKey || event.metaKey || event.altKey) return;
    const index = this.shown.indexOf(row);
    const folds = row.size > 0 && !this.sort;
    const steps = { ArrowDown: 1, ArrowUp: -1, PageDown: 20, PageUp: -20, End: Infinity, Home: -Infinity };
    const toggles = { Enter: true, " ": true, ArrowRight: !this.isOpen(row), ArrowLeft: this.isOpen(row) };
    if (event.key in steps) {
      this.focus(this.shown[Math.max(0, Math.min(this.shown.length - 1, index + steps[event.key]))], event);
    } else if (folds && toggles[event.key]) {
      event.preventDefault();
      this.toggle(row);
    } else if (event.key === "ArrowLeft" && row.parent && !this.sort) {
      this.focus(row.parent, event);
    }
  }

  reveal(number) {
    const row = this.rows[number];
    this.filter.value = "";
    this.onlyMarked.checked = false;
    this.sort = null;
    this.openTo(row);
    this.redraw(row);
    row.element.classList.add("target");
    this.focus(row);
    row.element.scrollIntoView({ block: "center" });
  }
}

// The fields are in the order of `_row_data` in parts.py.
function rowOf([label, depth = 0, path, cells = [], mark, note, hiddenCells = []]) {
  const expand = (cell) => (Array.isArray(cell) ? { text: cell[0], value: cell[1], share: cell[2] } : cell);
  return { label, depth, path: path || label, cells: cells.map(expand), mark, note, hiddenCells: hiddenCells.map(expand) };
}

function textOf(cell) {
  return typeof cell === "string" ? cell : (cell?.text ?? "");
}

function cellOf(row, column) {
  return row.cells[column - 1] ?? row.hiddenCells[column - 1 - row.cells.length];
}

// Let a long name wrap between its parts.
function breakable(name) {
  return name.split(/(?<=[/._](?!\d))/).flatMap((part, index) => (index ? [make("wbr"), part] : [part]));
}

function drawCell(cell, { title, isNumber, isMinor, cssWidth }) {
  const element = make("td", { className: isNumber ? "number" : "" });
  element.style.setProperty("--width", cssWidth);
  element.classList.toggle("minor", isMinor);
  element.classList.toggle("non-finite", NON_FINITE.test(title));
  if (cell.bins) {
    element.append(histogram(cell.bins), cell.sampled ? "~" : "");
    element.title = cell.sampled ? "From min to max, of a sample of the values" : "From min to max";
  } else if (cell.share !== undefined) {
    element.className = "bar";
    element.append(make("span", {}, cell.text), make("i"));
    element.style.setProperty("--share", `${100 * cell.share}%`);
  } else if (textOf(cell)) {
    element.append(textOf(cell));
  }
  return element;
}

const tables = new Map([...document.querySelectorAll(".table")].map((container) => [container.id, new Table(container)]));

function goTo(id) {
  const [name, row] = id.split("-");
  if (tables.get(name)?.rows[row]) return tables.get(name).reveal(Number(row));
  document.getElementById(id)?.focus();
  document.getElementById(id)?.scrollIntoView({ block: "start" });
}

// Links are followed here, since in a notebook's frame a link would load the notebook itself.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link) return;
  event.preventDefault();
  const hash = link.getAttribute("href");
  if (window === top && location.hash !== hash) history.pushState(null, "", hash); // so that Back returns here
  goTo(hash.slice(1));
});
addEventListener("hashchange", () => goTo(location.hash.slice(1)));
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input")) return;
  event.preventDefault();
  (event.target.closest(".table")?.querySelector("[type=search]") ?? document.querySelector("[type=search]"))?.focus();
});
narrow.addEventListener("change", () => tables.forEach((table) => table.redraw()));

function setPrinting(value) {
  if (value === isPrinting) return;
  isPrinting = value;
  for (const details of document.querySelectorAll("details")) {
    if (isPrinting) details.wasOpen = details.open;
    details.open = isPrinting || details.wasOpen;
  }
  tables.forEach((table) => table.redraw());
}
addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(false));

const root = document.documentElement;
document.getElementById("theme").onclick = () => {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = isDark ? "light" : "dark";
};
if (window.frameElement) {
  root.className = "framed";
  const host = parent.document.body.dataset;
  if (host.jpThemeLight) root.dataset.theme = host.jpThemeLight === "true" ? "light" : "dark";
  if (host.vscodeThemeKind) root.dataset.theme = host.vscodeThemeKind.includes("light") ? "light" : "dark";
  new ResizeObserver(() => (frameElement.style.height = `${document.body.offsetHeight + 2}px`)).observe(document.body);
}
if (location.hash) goTo(location.hash.slice(1));
