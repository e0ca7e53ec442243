// The labelling page: what each key and button does. An image shows a label only once the server has it on the disk.

import { Classes } from "./classes.js";
import { ask, byId, number, several, SKIPPED } from "./common.js";
import { coverWork, isAside, say, showBatch, showCurtain, showLarge, showProblem, showState } from "./display.js";
import { Grid } from "./grid.js";

const POLL_MILLISECONDS = 1000;

const history = []; // what can be undone: the server's number for it, and the screen as it was before
let state = null;
let seenNotices = 0;
let isOver = false;
let queue = Promise.resolve();
let waiting = 0;

const grid = new Grid({
  changed: drawBatch,
  enlarge: () => setLarge(true),
  takeHint: (tile) => inTurn(() => give(tile.hint, [tile])),
  colourOf: (name) => classes.colourOf(name),
});
const classes = new Classes({
  give: (name) => inTurn(() => give(name)),
  add: (label) => inTurn(async () => say(`Added the class ${(await act("add_class", { label })).label}.`)),
  remove: (label) => act("remove_class", { label }),
  browse: (label) => inTurn(() => browse(label, 0)),
  leave: () => grid.node.focus(),
  rename,
});

/** Keys count in their order, however fast they come. One that was meant for images that have since gone is dropped. */
function inTurn(work, needsSameImages = true) {
  const batch = grid.batch;
  document.body.ariaBusy = ++waiting > 0;
  queue = queue
    .then(() => (needsSameImages && grid.batch !== batch ? null : work()))
    .catch((error) => say(error.message, true))
    .finally(() => (document.body.ariaBusy = --waiting > 0));
}

async function act(route, body = {}) {
  const answer = await ask(route, body);
  takeState(answer.state);
  return answer;
}

function takeState(fresh) {
  if (state && fresh.version < state.version) return; // a poll that was overtaken
  state = fresh;
  classes.update(state.classes);
  showState(state);
  if (state.notices.length > seenNotices) {
    seenNotices = state.notices.length;
    byId("notice").firstChild.textContent = state.notices.at(-1);
    byId("notice").hidden = false;
  }
  grid.draw();
}

// ---- What is on the screen

async function load(route, details = {}) {
  const { clientWidth: width, clientHeight: height } = byId("stage");
  const count = width * height > 1_100_000 ? 40 : width * height > 300_000 ? 24 : 12;
  const { kind, tiles, suggestion, total } = await act(route, { count, ...details });
  for (const tile of tiles) tile.marked = kind === "alike";
  if (kind !== grid.batch.kind || kind === "alike") setLarge(false);
  await grid.show({ kind, tiles, suggestion, total, cursor: 0, ...details });
}

const browse = (label, start) => load("browse", { label, start });

function next() {
  const { kind, label, start, total } = grid.batch;
  if (kind !== "browse") return load(kind === "review" && grid.tiles.length ? "review" : "next");
  const staying = grid.tiles.filter((tile) => tile.label === label).length;
  return start + grid.tiles.length < total ? browse(label, start + staying) : load("next");
}

const isLarge = () => !byId("viewer").hidden;

function setLarge(isWanted) {
  byId("viewer").hidden = !(isWanted && grid.current);
  drawBatch();
}

/** The images that a class would go to. */
function targets() {
  if (grid.marked.length && !isLarge()) return grid.marked;
  return grid.current ? [grid.current] : [];
}

/** What Enter does. */
function mainAction() {
  const { kind, suggestion } = grid.batch;
  if (kind === "review" && grid.current) {
    return { text: `Keep ${grid.marked.length ? "these" : grid.current.label}`, run: keep };
  }
  if (kind === "review") return { text: "Go on", run: next };
  if (kind === "browse") return { text: "Go on", run: next };
  if (kind !== "alike" || !grid.tiles.length) return null;
  if (!grid.marked.length) return { text: "Go on", run: next };
  const known = classes.find(suggestion);
  if (!known) return null;
  const count = targets().length;
  const text = `${count === 1 ? "It is" : `All ${number(count)} are`} ${suggestion}`;
  return { text, example: known.example, run: () => give(suggestion) };
}

function drawBatch() {
  showBatch(grid, mainAction(), classes.all.length > 0);
  classes.suggest(grid.marked.length ? grid.batch.suggestion : null);
  byId("undo").disabled = !history.length;
  if (isLarge()) showLarge(grid.current);
}

// ---- Changing labels

const asSeen = (tiles) => tiles.map(({ id, label }) => ({ id, label }));

/** Without a name, the images are skipped. */
async function give(name, tiles = targets()) {
  if (!tiles.length) return;
  const before = structuredClone(grid.batch);
  const route = name === null ? "skip" : "label";
  const { action, label, conflicts } = await act(route, { images: asSeen(tiles), label: name })
    .catch((error) => Promise.reject(new Error(`Not saved. ${error.message}`)));
  const saved = tiles.filter(({ id }) => !conflicts.includes(id));
  for (const tile of saved) tile.label = label;
  const what = label === SKIPPED ? `skipping ${number(saved.length)}` : `${number(saved.length)} × ${label}`;
  if (action !== null) history.push({ action, what, before });
  const clash = `${several(conflicts.length, "image")} got another label elsewhere meanwhile, which stays.`;
  if (conflicts.length) say(`${clash} Saved: ${what}.`, true);
  else say(label === SKIPPED ? `Skipped ${number(saved.length)}.` : `Saved ${what}.`);
  await finishTiles(tiles);
}

async function keep() {
  const tiles = targets();
  await act("keep", { images: asSeen(tiles) });
  await finishTiles(tiles);
}

async function finishTiles(tiles) {
  for (const tile of tiles) Object.assign(tile, { done: true, marked: false });
  grid.moveToOpen();
  if (!grid.open.length) await next();
}

async function undo() {
  if (!history.length) return;
  const { action, what, before } = history.at(-1);
  const { kept } = await act("undo", { action });
  history.pop();
  say(`Undid ${what}.${kept ? ` ${several(kept, "image")} had been changed since, and stay so.` : ""}`, kept > 0);
  await grid.show(before);
}

async function rename(old, name, merge) {
  const before = structuredClone(grid.batch);
  const key = classes.keyOf(old);
  const { action, label, state: fresh } = await ask("rename", { old, new: name, merge });
  if (key && !merge) classes.keys.set(key, label);
  if (action !== null) history.push({ action, what: `${merge ? "merging" : "renaming"} ${old}`, before });
  for (const holder of [grid.batch, ...grid.tiles]) {
    for (const field of ["label", "suggestion"]) if (holder[field] === old) holder[field] = label;
  }
  takeState(fresh);
  say(merge ? `Merged ${old} into ${label}.` : `Renamed ${old} to ${label}.`);
}

async function save() {
  say("Saving the model…");
  await act("save").then(({ path }) => say(`Saved the model as ${path}.`), (error) => say(error.message, true));
}

async function finish() {
  await act("finish");
  isOver = true;
  const model = state.model ? `You saved a model as ${state.model}.` : "Give it to linear or auto as --labels.";
  showCurtain(`${several(state.labelled, "label")} in ${state.list}`, `${model} The same command goes on from here.`);
}

// ---- Keys and buttons

const COMMANDS = {
  accept: () => inTurn(() => mainAction()?.run()),
  skip: () => inTurn(() => give(null)),
  next: () => inTurn(() => grid.canMark && next()),
  back: () => inTurn(() => isAside(grid.batch) && load("next")),
  review: () => inTurn(() => load("review")),
  skipped: () => inTurn(() => browse(SKIPPED, 0)),
  undo: () => inTurn(undo, false),
  all: () => inTurn(() => grid.toggleAll()),
  enlarge: () => setLarge(!isLarge()),
  "close-viewer": () => setLarge(false),
  "help-button": () => byId("help").showModal(),
  finish: () => inTurn(finish, false),
  save: () => inTurn(() => void save(), false), // labelling goes on meanwhile
};
const MOVES = {
  ArrowLeft: () => -1,
  ArrowRight: () => 1,
  ArrowUp: () => -grid.columns,
  ArrowDown: () => grid.columns,
};
const KEYS = {
  Enter: COMMANDS.accept,
  "Shift Enter": () => inTurn(() => grid.current?.hint && give(grid.current.hint, [grid.current])),
  " ": () => inTurn(() => grid.toggle()),
  "Shift  ": () => inTurn(() => grid.leaveOutRest()),
  Escape: () => (isLarge() ? setLarge(false) : COMMANDS.back()),
  "+": COMMANDS.enlarge,
  "=": COMMANDS.enlarge,
  "-": COMMANDS.skip,
  ".": COMMANDS.next,
  "!": COMMANDS.review,
  "?": COMMANDS["help-button"],
  "/": () => classes.finder.focus(),
  "Ctrl z": COMMANDS.undo,
  "Ctrl a": COMMANDS.all,
  "Ctrl s": COMMANDS.save,
};

function onKey(event) {
  const { key, target } = event;
  if (!state || isOver || event.defaultPrevented || target.closest("input, dialog")) return;
  if (target.tagName === "BUTTON" && (key === "Enter" || key === " ")) return;
  const hasCtrl = (event.ctrlKey || event.metaKey) && !event.altKey;
  const plain = event.shiftKey && KEYS[`Shift ${key}`] ? `Shift ${key}` : key;
  const name = hasCtrl ? `Ctrl ${event.shiftKey ? "Shift " : ""}${key.toLowerCase()}` : plain;
  const className = classes.keys.get(name);
  if (MOVES[name] && !event.altKey) {
    grid.node.focus();
    inTurn(() => grid.move(MOVES[name]()));
  } else if (KEYS[name] || className) {
    if (event.repeat) return event.preventDefault(); // a key that is held down has judged nothing
    if (className) inTurn(() => give(className));
    else KEYS[name]();
  } else {
    if (!hasCtrl && ([...key].length === 1 || key === "Dead" || key === "Process")) classes.finder.focus();
    return; // and the letter goes there
  }
  event.preventDefault();
}

async function poll() {
  try {
    const fresh = await ask("state");
    if (isOver) return;
    byId("list-name").textContent = fresh.list;
    document.title = `${fresh.list}: Diptych`;
    if (fresh.starting) {
      const { step, done, total } = fresh.starting;
      const counted = total ? `${number(done)} of ${number(total)}. The next start reuses this work.` : "";
      showCurtain(step, counted, fresh.starting);
    } else {
      if (!state) begin();
      takeState(fresh);
    }
  } catch (error) {
    if (!isOver) showProblem(error.message);
  }
  if (!isOver) setTimeout(poll, state ? POLL_MILLISECONDS : POLL_MILLISECONDS / 4);
}

function begin() {
  coverWork(false);
  grid.node.focus();
  inTurn(() => load("next"));
}

addEventListener("keydown", onKey);
for (const [id, command] of Object.entries(COMMANDS)) {
  byId(id).onclick = () => {
    grid.node.focus();
    command();
  };
}
for (const dialog of document.querySelectorAll("dialog")) {
  dialog.querySelector(".close").onclick = () => dialog.close();
  dialog.onclose = () => grid.node.focus();
}
byId("notice").lastChild.onclick = () => {
  byId("notice").hidden = true;
  grid.node.focus();
};
poll();
