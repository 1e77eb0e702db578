// Asks for a reply and writes it down as it comes.

import { answerNow, chatChunks } from "./api.js";
import { SAMPLING } from "./format.js";

const underWay = new WeakMap(); // each reply's id on the server

/** Closes a reply's thought. If that has just ended by itself, there is nothing to say. */
export const hurry = (reply) => answerNow(underWay.get(reply)).catch(() => {});

/** The request that answers the last turn. Earlier thoughts stay out, as R1 expects. */
export function chatRequest(turns, settings) {
  const messages = settings.system.trim() ? [{ role: "system", content: settings.system }] : [];
  for (const { prompt, replies, shown } of turns.slice(0, -1)) {
    const { content, finish } = replies[shown];
    // A prompt that was refused, say as too long, would spoil every later request too.
    if (finish === "error" && !content) continue;
    messages.push({ role: "user", content: prompt }, { role: "assistant", content });
  }
  messages.push({ role: "user", content: turns.at(-1).prompt });

  const request = { messages };
  for (const name of SAMPLING) {
    if (settings[name] != null) request[name] = settings[name];
  }
  if (!settings.think) request.reasoning_effort = "none";
  return request;
}

/** Fills `reply`, calling `onChange` as it grows. Times run from the first token. */
export async function generate(reply, request, signal, onChange) {
  let first = null;
  let seconds = 0;
  for await (const { id, choices, usage } of chatChunks(request, signal)) {
    underWay.set(reply, id);
    const { delta, finish_reason, thinking_ended } = choices[0] ?? {};
    if (delta?.reasoning_content || delta?.content) {
      first ??= performance.now();
      seconds = (performance.now() - first) / 1000;
      reply.reasoning += delta.reasoning_content ?? "";
      if (reply.reasoning && !reply.content) reply.thinking_seconds = seconds;
      reply.content += delta.content ?? "";
    }
    if (finish_reason) reply.finish = finish_reason;
    if (thinking_ended) reply.thinking_ended = thinking_ended;
    if (usage) {
      reply.tokens = usage.completion_tokens;
      // Over less time than this, the figure would be the network's and not the model's.
      if (seconds >= 0.1) reply.tokens_per_second = (reply.tokens - 1) / seconds;
    }
    onChange();
  }
}
