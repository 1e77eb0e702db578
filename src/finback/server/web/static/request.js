// Builds the request from the turns that are shown, except those marked as left out.

import { turnsToDrop } from "./api.js";
import { SAMPLING } from "./format.js";
import { shownReply } from "./tree.js";

/** Returns the request that answers the last turn, and how many early turns did not fit. */
export async function fittedRequest(turns, settings, model, signal) {
  const whole = chatRequest(turns, settings, model);
  const bytes = new Blob([JSON.stringify(whole.messages)]).size; // no token is shorter than a byte
  const dropped = bytes > model.max_model_len / 2 ? await turnsToDrop(whole, signal) : 0;
  const sent = turns.filter((turn) => shownReply(turn).finish !== "too_long");
  const first = dropped ? turns.indexOf(sent[dropped]) : 0;
  return [chatRequest(turns.slice(first), settings, model), first];
}

/** Builds a chat request without earlier thoughts, as R1 expects. */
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
