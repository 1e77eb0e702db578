// Messages above the conversation, one at most for each topic.

import { $, fromTemplate } from "./dom.js";

const shown = new Map();

export function notify(topic, text, action = null) {
  const notice = fromTemplate("notice");
  $("p", notice).textContent = text;
  $(".dismiss", notice).onclick = () => withdraw(topic);
  Object.assign($(".action", notice), {
    hidden: !action,
    textContent: action?.label,
    onclick: action?.run,
  });
  withdraw(topic);
  shown.set(topic, notice);
  $("#notices").append(notice);
  return notice;
}

export function withdraw(topic) {
  shown.get(topic)?.remove();
  shown.delete(topic);
}
