"use strict";
// Text from the report is only ever given to textContent.

const ROWS_PER_DRAW = 200;
const MAX_ROWS_UNFOLDED = 60; // when the page opens
const SEVERITIES = ["error", "warning", "note"];
const narrow = matchMedia("(max-width: 44rem)");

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

class Table {
  constructor(container) {
    const data = JSON.parse(container.firstElementChild.textContent);
    this.container = container;
    this.columns = data.columns.map(([title, isNumber, isMinor]) => ({ title, isNumber, isMinor }));
    this.rows = data.rows;
    this.sort = null;
    this.linkRows();
    this.unfold();
    this.build();
    this.refresh();
  }

  linkRows() {
    const ancestors = [];
    for (const row of this.rows) {
      row.depth ??= 0;
      row.cells ??= [];
      row.parent = ancestors[row.depth - 1];
      row.size = 0;
      ancestors[row.depth] = row;
      if (row.parent) row.parent.size += 1;
      const rank = SEVERITIES.indexOf(row.mark);
      for (let above = row.parent; above && rank >= 0; above = above.parent) {
        above.innerSeverity = Math.min(above.innerSeverity ?? rank, rank);
      }
    }
    this.isNested = this.rows.some((row) => row.size);
  }

  // Unfold level by level, small groups first, while there is room. Then unfold the first findings.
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
    this.rows.filter((row) => row.mark).slice(0, 5).forEach((row) => this.openTo(row));
  }

  openTo(row) {
    for (let above = row.parent; above; above = above.parent) above.isOpen = true;
  }

  build() {
    const title = this.container.dataset.title;
    this.filter = make("input", { type: "search", placeholder: "Filter  /", oninput: () => this.refresh() });
    this.filter.setAttribute("aria-label", `Filter ${title}`);
    this.filter.onkeydown = (event) => {
      if (event.key === "ArrowDown" || event.key === "Enter") this.focus(this.shown[0], event);
    };
    this.onlyMarked = make("input", { type: "checkbox", onchange: () => this.refresh() });
    this.status = make("output");
    const tools = make("div", { className: "tools" }, this.filter);
    for (const [text, isOpen] of this.isNested ? [["Unfold all", true], ["Fold all", false]] : []) {
      const onclick = () => {
        this.rows.forEach((row) => (row.isOpen = isOpen));
        this.refresh();
      };
      tools.append(make("button", { type: "button", onclick }, text));
    }
    if (this.rows.some((row) => SEVERITIES.includes(row.mark))) {
      tools.append(make("label", {}, this.onlyMarked, " with findings"));
    }
    tools.append(this.status);
    this.head = make("tr");
    this.body = make("tbody", { onclick: (event) => this.onClick(event), onkeydown: (event) => this.onKey(event) });
    this.table = make("table", {}, make("thead", {}, this.head), this.body);
    this.table.setAttribute("role", "treegrid");
    this.table.setAttribute("aria-label", title);
    this.scroller = make("div", { className: "scroller" }, this.table);
    if (this.rows.length > 6 || this.isNested) this.container.append(tools);
    this.container.append(this.scroller);
    this.scroller.onscroll = () => {
      const { scrollTop, clientHeight, scrollHeight } = this.scroller;
      if (scrollTop + clientHeight > scrollHeight - 400) this.extend();
    };
    this.drawHead();
  }

  drawHead() {
    const isUsed = (index) => !index || this.rows.some((row) => textOf(row.cells[index - 1]) || row.cells[index - 1]?.bins);
    const isFilled = this.columns.some((_, index) => index && isUsed(index));
    this.visibleColumns = [...this.columns.keys()].filter(
      (index) => (isUsed(index) || (!isFilled && this.columns.length === 2)) && !(narrow.matches && this.columns[index].isMinor),
    );
    const cells = this.visibleColumns.map((index) => {
      const { title, isNumber } = this.columns[index];
      const hasBars = this.rows.some((row) => row.cells[index - 1]?.share !== undefined);
      const button = make("button", { type: "button", onclick: () => this.sortBy(index) }, title);
      return make("th", { scope: "col", className: isNumber && !hasBars ? "number" : "" }, title ? button : "");
    });
    this.head.replaceChildren(...cells, ...(isFilled || this.visibleColumns.length === 1 ? [make("th")] : []));
  }

  // Each click moves on: one direction, the other, and back to the tree.
  sortBy(index) {
    const first = this.rows.some((row) => row.cells[index - 1]?.value !== undefined) ? -1 : 1;
    const isSame = this.sort?.index === index;
    this.sort = !isSame ? { index, direction: first } : this.sort.direction === first ? { index, direction: -first } : null;
    this.refresh();
  }

  visibleRows() {
    const words = this.filter.value.toLowerCase().split(/\s+/).filter(Boolean);
    const matches = (row) => {
      if (this.onlyMarked.checked && !SEVERITIES.includes(row.mark)) return false;
      row.text ??= [row.path ?? row.label, row.size ? "" : row.note, ...row.cells.slice(0, 3).map(textOf)].join(" ").toLowerCase();
      return words.every((word) => row.text.includes(word));
    };
    this.isFiltered = words.length > 0 || this.onlyMarked.checked;
    if (this.sort) {
      const { index, direction } = this.sort;
      const keyOf = (row) => (index ? (row.cells[index - 1]?.value ?? textOf(row.cells[index - 1])) : (row.path ?? row.label));
      const order = new Intl.Collator("en", { numeric: true }).compare;
      const keyed = this.rows.filter((row) => (!row.size || row.cells.length) && matches(row)).map((row) => [keyOf(row), row]);
      keyed.sort(([a], [b]) => (a === "") - (b === "") || direction * (typeof a === "number" ? a - b : order(a, b)));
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

  // A filter unfolds everything. Rows folded under a filter reopen when it changes.
  isOpen(row) {
    return this.isFiltered ? row.closedUnder !== this.filter.value : Boolean(row.isOpen);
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
    this.visibleColumns.forEach((index, column) => {
      const cell = this.head.children[column];
      if (this.sort?.index === index) cell.setAttribute("aria-sort", this.sort.direction > 0 ? "ascending" : "descending");
      else cell.removeAttribute("aria-sort");
    });
    const top = index < 0 ? 0 : this.scroller.scrollTop;
    this.body.replaceChildren(...(this.start ? [this.button(`${this.start.toLocaleString("en")} earlier rows`, this.shown[this.start - 1])] : []));
    do this.extend();
    while (this.end <= index + ROWS_PER_DRAW / 4 && this.end < this.shown.length);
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
    const label = this.sort ? (row.path ?? row.label) : row.label;
    const line = make("tr", { row, tabIndex: -1 }, make("td", { title: row.path ?? "" }, label));
    if (row.mark) line.className = `marked ${row.mark}`;
    else if (row.innerSeverity !== undefined) line.className = `contains ${SEVERITIES[row.innerSeverity]}`;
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
    if (colSpan) line.append(make("td", { colSpan, className: isPlain ? "remark plain" : "remark" }, row.note ?? ""));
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
    if (this.isFiltered) row.closedUnder = this.isOpen(row) ? this.filter.value : null;
    else row.isOpen = !row.isOpen;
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
    this.refresh(row);
    row.element.classList.add("target");
    this.focus(row);
    row.element.scrollIntoView({ block: "center" });
  }
}

function textOf(cell) {
  return typeof cell === "string" ? cell : (cell?.text ?? "");
}

function drawCell(cell, { title, isNumber, isMinor }) {
  const element = make("td", { className: isNumber ? "number" : "" });
  element.classList.toggle("minor", isMinor);
  element.classList.toggle("non-finite", title.startsWith("NaN"));
  if (cell.bins) {
    element.append(histogram(cell.bins), cell.sampled ? "~" : "");
    element.title = cell.sampled ? "From min to max, of a sample of the values" : "From min to max";
  } else if (cell.share !== undefined) {
    element.className = "bar";
    element.append(make("span", {}, cell.text), make("i"));
    element.style.setProperty("--share", `${100 * cell.share}%`);
  } else {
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
  goTo(link.getAttribute("href").slice(1));
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input")) return;
  event.preventDefault();
  (event.target.closest(".table")?.querySelector("[type=search]") ?? document.querySelector("[type=search]"))?.focus();
});
narrow.addEventListener("change", () => tables.forEach((table) => (table.drawHead(), table.refresh())));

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
