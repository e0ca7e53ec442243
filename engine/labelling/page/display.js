// What the page says: about the images on the screen, and about the list and the model.

import { byId, element, imageUrl, number, several, SKIPPED } from "./common.js";

export const isAside = (batch) => batch.kind === "review" || batch.kind === "browse";

export function say(text, isError = false) {
  Object.assign(byId("status"), { textContent: text, title: text, className: isError ? "error" : "" });
}

export function showProblem(text) {
  Object.assign(byId("problem"), { textContent: text, hidden: !text });
}

/** In the place of the work: at the start, with `progress`, and at the end. */
export function showCurtain(title, text, progress) {
  const [heading, bar, paragraph] = byId("curtain").children;
  [heading.textContent, paragraph.textContent, bar.hidden] = [title, text, !progress];
  if (progress?.total) bar.value = progress.done / progress.total;
  else bar.removeAttribute("value");
  coverWork(true);
}

export function coverWork(isCovered) {
  byId("curtain").hidden = !isCovered;
  document.querySelector("main").hidden = byId("menu").hidden = isCovered;
}

export function showState(state) {
  const { top1, top1_low: low, top1_high: high, constant_top1: guessing, images } = state.scores;
  byId("labelled").textContent = `${number(state.labelled)} labelled`;
  byId("left").textContent = ` · ${number(state.left)} to go`;
  byId("learning").hidden = !state.is_learning;
  byId("score").hidden = top1 === undefined;
  if (top1 !== undefined) {
    byId("top1").textContent = `${top1.toFixed(0)}%`;
    byId("interval").textContent = `95% interval: ${low.toFixed(0)} to ${high.toFixed(0)}%`;
    Object.assign(byId("range").style, { left: `${low}%`, width: `${high - low}%` });
    byId("point").style.left = `${top1}%`;
  }
  const sentences = [...state.sentences];
  if (top1 !== undefined) { // the first one gives the score in words
    sentences[0] = `On ${number(images)} random images. Guessing scores ${guessing.toFixed(0)}%.`;
  }
  if (byId("sentences").textContent !== sentences.join("")) {
    byId("sentences").replaceChildren(...sentences.map((sentence) => element("p", {}, sentence)));
  }
  byId("review").firstChild.textContent = `Review ${number(state.doubts)} doubtful`;
  byId("review").hidden = !state.doubts;
  Object.assign(byId("skipped"), { textContent: `${number(state.skipped)} skipped`, hidden: !state.skipped });
  byId("save").disabled = state.classes.filter(({ count }) => count).length < 2;
  showProblem(state.problem);
}

/** `main` is what Enter does: its text, and perhaps an example of its class. */
export function showBatch(grid, main, hasClasses) {
  const [title, hint] = words(grid, hasClasses);
  [byId("title").textContent, byId("hint").textContent] = [title, hint];
  const [picture, text] = byId("accept").children;
  byId("accept").hidden = !main;
  text.textContent = main?.text ?? "";
  picture.hidden = (main?.example ?? null) === null;
  if (!picture.hidden) picture.src = imageUrl(main.example, "small");
  byId("all").hidden = !grid.canMark || !grid.tiles.length;
  byId("next").hidden = !grid.canMark;
  byId("back").hidden = !isAside(grid.batch);
}

function words({ batch, tiles, marked, open }, hasClasses) {
  if (batch.kind === "random") {
    return [`Spot check: ${several(open.length, "random image")}`,
      "The accuracy is measured on these, so there is no suggestion. Give the framed one its class."];
  }
  if (batch.kind === "review") {
    return batch.total
      ? [several(batch.total, "doubtful label"), "The model would say otherwise. Keep the framed label, or correct it."]
      : ["No doubtful label is left", ""];
  }
  if (batch.kind === "browse") {
    const range = tiles.length ? `${number(batch.start + 1)} to ${number(batch.start + tiles.length)} of` : "none of";
    return [`${batch.label === SKIPPED ? "Skipped" : batch.label}: ${range} ${number(batch.total)}`,
      "To correct some, mark them and give them another class."];
  }
  if (!tiles.length) return ["No image is left to label", "Review the doubtful ones, and save the model."];
  if (open.length < tiles.length && !marked.length) {
    return [`${number(open.length)} left out`, "Give the framed one its class, or go on."];
  }
  const title = marked.length === tiles.length ? several(tiles.length, "look-alike")
    : `${number(marked.length)} of ${several(tiles.length, "look-alike")}`;
  if (!marked.length) return [title, "Mark some, or give the framed one its class."];
  const then = batch.suggestion ? "accept, or choose another class" : hasClasses ? "choose or type their class"
    : "type their class and press Enter";
  return [title, `Leave out the odd ones with a click or Space. Then ${then}.`];
}

export function showLarge(tile) {
  if (!tile) return;
  byId("large").src = imageUrl(tile.id, "large");
  byId("input").src = imageUrl(tile.id, "input");
  byId("large-name").textContent = tile.name;
  const label = tile.label === SKIPPED ? "skipped" : tile.label;
  byId("large-state").textContent = label || (tile.marked ? "marked" : "not marked");
}
