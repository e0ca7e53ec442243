// The list of classes: their keys, finding one by typing, and the dialog that renames and merges.

import { byId, colour, element, imageUrl, number } from "./common.js";

const DIGITS = [..."1234567890"];

export class Classes {
  /** `events` has give(name), add(name), rename(old, name, merge), remove(name), browse(name) and leave(). */
  constructor(events) {
    this.events = events;
    this.all = [];
    this.keys = new Map(); // from a digit to a class
    this.suggested = null;
    this.options = []; // those that fit what is typed
    this.highlighted = 0;
    this.drawn = "";
    this.finder = byId("finder");
    this.finder.oninput = () => this.highlight(0);
    this.finder.onkeydown = (event) => this.onKey(event);
  }

  update(all) {
    this.all = all;
    this.assignKeys(all.map(({ name }) => name));
    this.draw();
  }

  suggest(name) {
    this.suggested = name;
    this.draw();
  }

  find(name) {
    return this.all.find((known) => known.name === name);
  }

  colourOf(name) {
    return this.find(name) ? colour(this.all.indexOf(this.find(name))) : "";
  }

  /** A class keeps its key. One that is named by a digit gets that, and longer numbers can only be typed. */
  assignKeys(names) {
    if (names.some((name) => /^\d\d+$/.test(name))) return this.keys.clear();
    for (const [digit, name] of this.keys) if (!names.includes(name)) this.keys.delete(digit);
    for (const name of names) if (DIGITS.includes(name)) this.keys.set(name, name);
    for (const name of names) {
      const free = DIGITS.find((digit) => !this.keys.has(digit));
      if (free && !this.keyOf(name)) this.keys.set(free, name);
    }
  }

  keyOf(name) {
    return DIGITS.find((digit) => this.keys.get(digit) === name);
  }

  highlight(place) {
    this.highlighted = Math.max(0, Math.min(place, this.options.length - 1));
    this.draw();
    byId("classes").querySelector(".highlighted")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  onKey(event) {
    const option = this.options[this.highlighted];
    if (event.isComposing) return;
    if (event.key === "ArrowDown") this.highlight(this.highlighted + 1);
    else if (event.key === "ArrowUp") this.highlight(this.highlighted - 1);
    else if (event.key === "Escape") this.stopTyping();
    else if (event.key === "F2" && option && !option.isNew) this.edit(option);
    else if (event.key === "Enter" && this.finder.value.trim()) this.choose(option, event.shiftKey);
    else if (event.key === "Enter") this.stopTyping();
    else return;
    event.preventDefault();
  }

  choose({ name }, onlyAdds) {
    this.stopTyping();
    if (onlyAdds) this.events.add(name);
    else this.events.give(name);
  }

  stopTyping() {
    this.finder.value = "";
    this.highlight(0);
    this.events.leave();
  }

  draw() {
    const typed = this.finder.value.trim();
    const plain = (name) => name.toLowerCase();
    const rank = ({ name }) => (name === typed ? 0 : plain(name) === plain(typed) ? 1
      : plain(name).startsWith(plain(typed)) ? 2 : 3);
    this.options = this.all.filter(({ name }) => plain(name).includes(plain(typed))).sort((a, b) => rank(a) - rank(b));
    const exists = this.options.length && rank(this.options[0]) <= (typed.length > 1 ? 1 : 0); // A is not a
    if (typed && !exists) this.options.push({ name: typed, isNew: true });

    const looks = JSON.stringify([this.options, typed && this.highlighted, this.suggested, [...this.keys]]);
    if (looks === this.drawn) return; // or a button would lose the focus at each poll
    this.drawn = looks;
    const most = Math.max(1, ...this.all.map(({ count }) => count));
    byId("classes").replaceChildren(...this.options.map((option, place) => {
      const row = option.isNew ? this.makeNewRow(option) : this.makeRow(option, most);
      row.classList.toggle("highlighted", Boolean(typed) && place === this.highlighted);
      return row;
    }));
  }

  makeNewRow(option) {
    const give = element("button", { className: "give", onclick: () => this.choose(option) });
    give.append(element("small", {}, "new class"), element("span", { className: "name" }, option.name));
    return element("li", { className: "new" }, give);
  }

  makeRow(option, most) {
    const { name, count, example } = option;
    const picture = example === null ? element("i") : element("img", { src: imageUrl(example, "small"), alt: "" });
    const give = element("button", { className: "give", title: name, onclick: () => this.choose(option) });
    give.append(element("kbd", {}, this.keyOf(name) ?? ""), picture, element("span", { className: "name" }, name));
    const browse = element("button", { className: "count", title: `Show the images of ${name}` }, number(count));
    const edit = element("button", { className: "more", title: "Rename or merge", ariaLabel: `Edit ${name}` }, "⋯");
    browse.onclick = () => this.events.browse(name);
    edit.onclick = () => this.edit(option);
    const row = element("li", { className: name === this.suggested ? "suggested" : "" }, give, browse, edit);
    row.style.setProperty("--colour", this.colourOf(name));
    row.style.setProperty("--share", count / most);
    return row;
  }

  edit({ name, count }) {
    const dialog = byId("edit");
    const others = this.all.filter((other) => other.name !== name);
    const trying = (action) => () => action().then(
      () => dialog.close(),
      (error) => (dialog.querySelector(".error").textContent = error.message));
    this.stopTyping();
    dialog.querySelector("h2").textContent = name;
    dialog.querySelector(".error").textContent = "";
    byId("new-name").value = name;
    byId("other-class").replaceChildren(...others.map((other) => element("option", { value: other.name }, other.name)));
    byId("merge").disabled = !others.length;
    byId("remove").hidden = count > 0;
    byId("browse").hidden = count === 0;
    byId("rename").onclick = trying(() => this.events.rename(name, byId("new-name").value, false));
    byId("merge").onclick = trying(() => this.events.rename(name, byId("other-class").value, true));
    byId("remove").onclick = trying(() => this.events.remove(name));
    byId("browse").onclick = trying(async () => this.events.browse(name));
    byId("new-name").onkeydown = (event) => {
      if (event.key === "Enter" && !event.isComposing) byId("rename").click();
    };
    dialog.showModal();
    byId("new-name").select();
  }
}
