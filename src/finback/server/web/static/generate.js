// Requests a reply and records it as it streams.

import { answerNow, chatChunks } from "./api.js";

const underWay = new WeakMap(); // each reply's id on the server

/** Closes a reply's thought. Errors are ignored, since the thought may have just ended. */
export const hurry = (reply) => answerNow(underWay.get(reply)).catch(() => {});

/** Fills `reply`, calling `onChange` as it grows. Times are measured from the first token. */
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
      const thought = usage.completion_tokens_details?.reasoning_tokens ?? 0; // never resent
      reply.context_used = (usage.prompt_tokens ?? 0) + reply.tokens - thought;
      // Over a shorter time, the rate would measure the network rather than the model.
      if (seconds >= 0.1) reply.tokens_per_second = (reply.tokens - 1) / seconds;
    }
    onChange();
  }
}
