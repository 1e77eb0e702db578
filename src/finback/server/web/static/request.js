// What the model gets: the turns that are shown, but for those that the page marks as left out.

import { countTokens } from "./api.js";
import { SAMPLING } from "./format.js";
import { shownReply } from "./tree.js";

/**
 * The request that answers the last turn, and how many of the first had no room. As in the
 * terminal, the prompt leaves the reply a quarter of the context.
 */
export async function fittedRequest(turns, settings, model, signal) {
  const context = model.max_model_len;
  const limit = context - Math.min(settings.max_tokens ?? context, context / 4);
  const from = (first) => chatRequest(turns.slice(first), settings, model);
  const fits = async (first, most) => {
    const bytes = new Blob([JSON.stringify(from(first).messages)]).size; // no token is shorter
    return bytes <= most || (await countTokens(from(first), signal)) <= most;
  };

  // Leaving out what was left out last time, or else more than is needed, keeps the prompt cached.
  const before = turns.length > 1 ? (shownReply(turns.at(-2)).left_out ?? 0) : 0;
  for (const first of new Set([0, before])) {
    if (first >= turns.length - 1 || (await fits(first, limit))) return [from(first), first];
  }
  let [low, high] = [before + 1, turns.length - 1];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (await fits(middle, limit * 0.75)) high = middle;
    else low = middle + 1;
  }
  return [from(low), low];
}

/** Earlier thoughts stay out, as R1 expects. */
function chatRequest(turns, settings, model) {
  const messages = settings.system.trim() ? [{ role: "system", content: settings.system }] : [];
  for (const turn of turns) {
    const { content, finish } = shownReply(turn);
    if (finish === "too_long") continue;
    messages.push({ role: "user", content: [...turn.files.map(quoted), turn.prompt].join("\n\n") });
    if (content) messages.push({ role: "assistant", content });
  }
  const request = { model: model.id, messages };
  for (const name of SAMPLING) {
    if (settings[name] != null) request[name] = settings[name];
  }
  if (!settings.think) request.reasoning_effort = "none";
  return request;
}

function quoted({ name, text }) {
  let fence = "```";
  while (text.includes(fence)) fence += fence;
  return `${name}:\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
}
