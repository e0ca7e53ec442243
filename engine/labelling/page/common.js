// What all parts of the page use. Names of classes and files only ever become text nodes.

export const byId = (id) => document.getElementById(id);
export const imageUrl = (id, size) => `image/${id}/${size}`;
export const number = (value) => value.toLocaleString("en");
export const several = (count, word) => `${number(count)} ${word}${count === 1 ? "" : "s"}`;
export const SKIPPED = "?";

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** The server's answer. It throws an Error whose message is for the user. */
export async function ask(route, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  let response;
  try {
    response = await fetch(route, body ? post : {});
  } catch {
    throw new Error("The server does not answer. Is diptych label still running? What it confirmed is in the list.");
  }
  const answer = await response.json().catch(() => ({ error: `The answer is not Diptych's (${response.status}).` }));
  if (answer.error) throw new Error(answer.error);
  return answer;
}

/** A steady colour for a class, from its place in the list. */
export function colour(place) {
  return `oklch(0.62 0.15 ${(255 + 137.5 * place) % 360})`;
}
