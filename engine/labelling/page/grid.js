// The images on the screen: which are marked, which one has the frame, and how they fit.

import { byId, element, imageUrl, SKIPPED } from "./common.js";

const GAP = 8;
const LARGEST_TILE = 340;

export class Grid {
  /** `events` has changed(), enlarge(), takeHint(tile) and colourOf(label). */
  constructor(events) {
    this.events = events;
    this.node = byId("grid");
    this.batch = { kind: "none", tiles: [], cursor: 0 };
    this.nodes = [];
    this.columns = 1;
    this.shape = 1; // of a tile: its width over its height
    this.painting = null; // while the mouse is down: whether the tiles under it become marked
    new ResizeObserver(() => this.fit()).observe(byId("stage"));
    addEventListener("mouseup", () => (this.painting = null));
  }

  get tiles() { return this.batch.tiles; }
  get current() { return this.tiles[this.batch.cursor]; }
  get marked() { return this.tiles.filter((tile) => tile.marked); }
  get open() { return this.tiles.filter((tile) => !tile.done); }
  /** The score rests on the random ones, so each of them is judged alone. */
  get canMark() { return this.batch.kind !== "random"; }

  /** Nothing changes until the pictures have come, so that no key can label what was not seen. */
  async show(batch) {
    const pictures = batch.tiles.map((tile) =>
      element("img", { src: imageUrl(tile.id, "small"), alt: tile.name, draggable: false }));
    await Promise.all(pictures.map((picture, place) => picture.decode().catch(() => {
      Object.assign(batch.tiles[place], { marked: false, broken: true });
    })));
    const shapes = pictures.map((picture) => picture.naturalWidth / picture.naturalHeight || 1).sort((a, b) => a - b);
    this.shape = Math.min(Math.max(shapes[shapes.length >> 1] ?? 1, 0.6), 1.8);
    this.batch = batch;
    this.nodes = pictures.map((picture, place) => this.makeTile(picture, place));
    this.node.replaceChildren(...this.nodes);
    this.node.dataset.kind = batch.kind;
    this.fit();
    this.draw();
  }

  makeTile(picture, place) {
    const tile = this.tiles[place];
    const zoom = element("button", { className: "zoom", tabIndex: -1, title: "Large view" }, "+");
    const hint = element("button", { className: "likelier", tabIndex: -1, title: "Shift+Enter" }, `→ ${tile.hint}`);
    const caption = element("div", { className: "caption" }, element("span"), tile.hint ? hint : "");
    const node = element("div", { className: "tile", id: `tile-${place}`, role: "option", title: tile.name });
    node.append(picture, zoom, caption);
    zoom.onclick = () => this.events.enlarge();
    hint.onclick = () => this.events.takeHint(tile);
    node.onmousedown = (event) => { // which a finger sends for a tap, and not for scrolling
      if (event.button) return;
      this.batch.cursor = place;
      if (event.target.tagName === "BUTTON") return this.draw();
      if (event.shiftKey) return this.leaveOutRest();
      this.toggle();
      this.painting = tile.marked;
    };
    node.onmouseenter = (event) => {
      if (this.painting === null || !event.buttons || !this.canMark) return;
      tile.marked = this.painting && !tile.broken;
      this.draw();
    };
    return node;
  }

  /** All tiles are in view at once, and as large as that allows. */
  fit() {
    const { clientWidth: width, clientHeight: height } = byId("stage");
    let best = 0;
    for (let columns = 1; columns <= this.tiles.length; columns++) {
      const rows = Math.ceil(this.tiles.length / columns);
      const side = Math.min(width / columns - GAP, (height / rows - GAP) * this.shape, LARGEST_TILE);
      if (side > best) [best, this.columns] = [side, columns];
    }
    this.node.style.gridTemplateColumns = `repeat(${this.columns}, ${Math.floor(best)}px)`;
    this.node.style.gridAutoRows = `${Math.floor(best / this.shape)}px`;
  }

  draw() {
    this.tiles.forEach((tile, place) => {
      const node = this.nodes[place];
      node.ariaSelected = Boolean(tile.marked);
      node.classList.toggle("framed", place === this.batch.cursor);
      node.classList.toggle("done", Boolean(tile.done));
      node.classList.toggle("left-out", this.batch.kind === "alike" && !tile.marked && this.marked.length > 0);
      const caption = node.querySelector(".caption span");
      caption.textContent = tile.label === SKIPPED ? "skipped" : tile.label;
      caption.style.background = this.events.colourOf(tile.label);
    });
    this.node.setAttribute("aria-activedescendant", `tile-${this.batch.cursor}`);
    this.events.changed();
  }

  move(steps) {
    if (this.tiles[this.batch.cursor + steps]) this.batch.cursor += steps;
    this.draw();
  }

  moveToOpen() {
    const places = this.tiles.flatMap((tile, place) => (tile.done ? [] : [place]));
    this.batch.cursor = places.find((place) => place >= this.batch.cursor) ?? places[0] ?? this.batch.cursor;
    this.draw();
  }

  toggle() {
    if (this.current && this.canMark) this.current.marked = !this.current.marked && !this.current.broken;
    this.draw();
  }

  toggleAll() {
    const marked = this.canMark && !this.marked.length;
    for (const tile of this.tiles) tile.marked = marked && !tile.done && !tile.broken;
    this.draw();
  }

  leaveOutRest() {
    for (const tile of this.tiles.slice(this.batch.cursor)) tile.marked = false;
    this.draw();
  }
}
