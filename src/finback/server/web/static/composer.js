// Where the user types, sends and stops.

import { $ } from "./dom.js";

const box = $("#prompt");
const touch = matchMedia("(pointer: coarse)");

export class Composer {
  #running = false;

  constructor({ onSend, onStop }) {
    $("#composer").onsubmit = (event) => {
      event.preventDefault();
      const text = box.value;
      if (this.#running || !text.trim()) return;
      box.value = "";
      fit();
      onSend(text);
    };
    box.oninput = fit;
    box.onkeydown = (event) => {
      // A phone has no Shift+Enter, and an input method uses Enter to pick a word.
      const composing = event.isComposing || event.keyCode === 229;
      if (event.key !== "Enter" || event.shiftKey || composing || touch.matches) return;
      event.preventDefault();
      $("#composer").requestSubmit();
    };
    $("#stop").onclick = onStop;
    addEventListener("keydown", ({ key, isComposing }) => {
      if (key === "Escape" && !isComposing && !$("dialog[open], :popover-open")) onStop();
    });
    for (const example of $("#examples").children) example.onclick = () => onSend(example.textContent);
  }

  set running(running) {
    const focused = document.activeElement === $(running ? "#send" : "#stop");
    this.#running = running;
    $("#send").hidden = running;
    $("#stop").hidden = !running;
    if (focused) this.focus();
  }

  /** Not on a phone, whose keyboard would cover the reply. */
  focus() {
    if (!touch.matches) box.focus();
  }
}

function fit() {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}
